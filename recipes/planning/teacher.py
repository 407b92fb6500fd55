"""`teacher.name=`: finds that model, refuses one that the student cannot learn from, and counts its bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from recipes.compat.models import quantizable_layers, stored_quantization
from recipes.config.plugins import provided
from recipes.core.config import AdapterConfig, Config, QuantizationConfig
from recipes.core.errors import UserError
from recipes.core.plugin import Plugin
from recipes.core.quantizer import Quantizer
from recipes.core.run import BaseModel, PreparedData, Teacher
from recipes.data.tokenize.template import TEACHERS_TEMPLATE
from recipes.data.tokenize.tokenizer import load_tokenizer
from recipes.models.base_model import check_model_name
from recipes.models.loading import empty_model, model_config
from recipes.models.prequantized import quantizer_of
from recipes.planning.layout import choose_quantizer
from recipes.run_folder.earlier_run import find_start


def find_teacher(config: Config, plugins: Iterable[Plugin] = ()) -> Teacher | None:
    """It is named as the model to train is. No weights are downloaded."""
    if (asked := config.teacher).name is None:
        return None
    as_model = {
        "model": config.model.model_copy(
            update={"name": asked.name, "revision": asked.revision, "quantization": "none"}
        ),
        "quantization": QuantizationConfig(name=asked.quantization),
        "adapter": AdapterConfig(name="lora"),
        "force": config.force or bool(config.resume),  # a run that has begun keeps its teacher
    }
    try:
        start = find_start(config.model_copy(update=as_model | {"given": frozenset(), "resume": None}))
        check_model_name(start.base.name)
        model = start.resolve()
        stored_in = quantizer_of(stored_quantization(model_config(model, config.model.trust_remote_code)))
        return Teacher(model, choose_quantizer(start.config, provided(Quantizer, plugins), stored_in).value)
    except UserError as error:
        told = (
            one.replace("model.name", "teacher.name").replace("quantization.name", "teacher.quantization")
            for one in error.problems
        )
        raise type(error)(*told) from None


def check_vocabulary(config: Config, teacher: Teacher, tokenizer: Any) -> None:
    """Its distribution is learnt token by token, so each must have one meaning to both. It may know more."""
    theirs = load_tokenizer(config.model, teacher.model).get_vocab()
    if unknown := sorted(
        (number, token) for token, number in tokenizer.get_vocab().items() if theirs.get(token) != number
    ):
        raise UserError(
            f"the teacher {config.teacher.name} has another vocabulary: {len(unknown):,} tokens differ, "
            f"such as {unknown[0][1]!r}. Name a teacher of the student's family. Or let this one answer your prompts, "
            "and train on those replies with recipes.sft."
        )


def template_for_student(config: Config, student: BaseModel) -> str | None:
    """The teacher's chat template, if the student has none. The teacher is asked in it, and ends its replies by it."""
    own = load_tokenizer(config.model, student)
    if own.chat_template or (teacher := find_teacher(config)) is None:
        return None
    theirs = load_tokenizer(config.model, teacher.model)
    if not theirs.chat_template:
        return None
    with_their_end = "" if theirs.eos_token == own.eos_token else f"{{%- set eos_token = {theirs.eos_token!r} -%}}"
    return TEACHERS_TEMPLATE + with_their_end + theirs.get_chat_template()


def end_token_warnings(config: Config, teacher: Teacher, data: PreparedData) -> Iterator[str]:
    """A student learns to end its replies as the teacher does, so it must stop on the teacher's end token."""
    theirs = load_tokenizer(config.model, teacher.model)
    if theirs.chat_template and data.stop_token_id not in (*teacher.model.stop_token_ids, theirs.eos_token_id):
        token = data.tokenizer.convert_ids_to_tokens(data.stop_token_id)
        yield (
            f"the student's replies end on {token}, which the teacher does not stop on, so the student may never learn "
            "to stop. Give it the teacher's template with model.chat_template=FILE."
        )


def teacher_bytes(config: Config, teacher: Teacher | None) -> Callable[[int], float]:
    """From the bytes of a number that is not quantized."""
    if teacher is None:
        return lambda itemsize: 0
    shape = empty_model(model_config(teacher.model, trusted := config.model.trust_remote_code), trusted)
    layers = [layer.weight.shape for _, layer in quantizable_layers(shape)]
    others = shape.num_parameters() - sum(layer.numel() for layer in layers)

    @functools.cache
    def total(itemsize: int) -> float:
        stored = (teacher.quantizer.stored_bytes(outputs, inputs, itemsize, True) for outputs, inputs in layers)
        return others * itemsize + sum(values + scales for values, scales in stored)

    return total
