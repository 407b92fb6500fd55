"""The teacher as a part of a run: finding it, checking it against the student, and loading it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from recipes.compat.models import outside_deepspeed, quantizable_layers, stored_quantization
from recipes.config.plugins import provided
from recipes.core.config import AdapterConfig, Config, QuantizationConfig, TeacherConfig
from recipes.core.errors import UserError
from recipes.core.plugin import Plugin
from recipes.core.quantizer import Quantizer
from recipes.core.run import BaseModel, Component, PreparedData, Run
from recipes.data.tokenize.template import BORROWED_TEMPLATE
from recipes.data.tokenize.tokenizer import load_tokenizer
from recipes.models.base_model import check_model_name
from recipes.models.loading import empty_model, model_config
from recipes.models.prequantized import quantizer_of
from recipes.planning.layout import choose_quantizer
from recipes.run_folder.earlier_run import find_start

if TYPE_CHECKING:
    import torch

# The teacher is found and loaded as a model with an adapter is, since the base weights are then frozen.
_AS_FROZEN = AdapterConfig(name="lora")


@dataclass(frozen=True)
class Teacher(Component):
    key = "teacher"
    has_downloads = True

    settings: TeacherConfig
    model: BaseModel
    quantizer: Quantizer

    @classmethod
    def is_named_in(cls, config: Config) -> bool:
        return config.teacher.name is not None

    @classmethod
    def settle_config(cls, config: Config, find_model: Callable[[], BaseModel]) -> Config:
        """Give a student without a chat template the teacher's, in which the teacher is asked and ends its replies."""
        if config.model.chat_template:
            return config
        own = load_tokenizer(config.model, find_model())
        if own.chat_template:
            return config
        theirs = load_tokenizer(config.model, cls.find(config).model)
        if not theirs.chat_template:
            return config

        template = BORROWED_TEMPLATE.format(lender=cls.key)
        if theirs.eos_token != own.eos_token:
            template += f"{{%- set eos_token = {theirs.eos_token!r} -%}}"
        return config.with_values({"model.chat_template": template + theirs.get_chat_template()})

    @classmethod
    def find(cls, config: Config, plugins: Iterable[Plugin] = ()) -> Teacher:
        """Find the teacher as a model to train is found: by a hub id, a folder or an earlier run's folder."""
        as_model = config.with_values(
            {
                "model.name": config.teacher.name,
                "model.revision": config.teacher.revision,
                "model.quantization": "none",
                "quantization": QuantizationConfig(name=config.teacher.quantization),
                "adapter": _AS_FROZEN,
                "force": config.force or bool(config.resume),  # a run that has begun keeps its teacher
                "given": frozenset(),
                "resume": None,
            }
        )
        try:
            start = find_start(as_model)
            check_model_name(start.base.name)
            model = start.resolve()
            stored_in = quantizer_of(stored_quantization(model_config(model, config.model.trust_remote_code)))
            quantizer = choose_quantizer(start.config, provided(Quantizer, plugins), stored_in).value
        except UserError as error:
            raise type(error)(*(_with_teachers_keys(problem) for problem in error.problems)) from None
        return cls(config.teacher, model, quantizer)

    def check_models(self, config: Config, data: PreparedData) -> Iterator[str]:
        """Refuse a teacher with another vocabulary, and warn if it does not stop on the student's end token."""
        theirs = load_tokenizer(config.model, self.model)
        self._check_vocabulary(theirs.get_vocab(), data.tokenizer.get_vocab())
        if theirs.chat_template and data.stop_token_id not in (*self.model.stop_token_ids, theirs.eos_token_id):
            token = data.tokenizer.convert_ids_to_tokens(data.stop_token_id)
            yield (
                f"the student's replies end on {token}, which the teacher does not stop on, so the student may never "
                "learn to stop. Give it the teacher's template with model.chat_template=FILE."
            )

    @property
    def models(self) -> tuple[BaseModel, ...]:
        return (self.model,)

    def with_models(self, change: Callable[[BaseModel], BaseModel]) -> Teacher:
        return replace(self, model=change(self.model))

    def model_bytes(self, config: Config) -> Callable[[int], float]:
        """Return a function from the bytes of an unquantized number to the bytes of the teacher's weights."""
        trusted = config.model.trust_remote_code
        skeleton = empty_model(model_config(self.model, trusted), trusted)
        shapes = [layer.weight.shape for _, layer in quantizable_layers(skeleton)]
        other_parameters = skeleton.num_parameters() - sum(shape.numel() for shape in shapes)

        @functools.cache
        def count(itemsize: int) -> float:
            total = other_parameters * itemsize
            for outputs, inputs in shapes:
                values, scales = self.quantizer.stored_bytes(outputs, inputs, itemsize, True)
                total += values + scales
            return total

        return count

    def identity(self) -> list[str]:
        return [self.model.digest, self.quantizer.name, self.settings.replies]

    def pinned_settings(self) -> dict[str, Any]:
        """Return the commit of a teacher from the hub. One that is an earlier run has that run's base pinned there."""
        if self.model.name != self.settings.name:
            return {}
        return {"revision": self.model.revision}

    def panel_line(self) -> tuple[str, str]:
        note = f"in {self.quantizer.name}" if self.quantizer.quantizes else ""
        return str(self.settings.name), note

    def load(self, run: Run, student: torch.nn.Module) -> torch.nn.Module:
        """Load the teacher, frozen and whole on this rank's device.

        Its head is cut or filled to the size of the student's, since a family pads its models' heads unequally.
        """
        from recipes.compat.adapters import expose_head_bias
        from recipes.run_folder.stored_adapter import with_saved_adapter
        from recipes.training.build import load_frozen_copy

        as_trained_model = replace(
            run,
            model=self.model,
            plan=replace(run.plan, quantizer=self.quantizer),
            data=replace(run.data, added_token_ids=()),
            config=run.config.with_values({"adapter": _AS_FROZEN}),
        )
        model = load_frozen_copy(as_trained_model)
        own_size = model.config.get_text_config().vocab_size
        students_size = student.config.get_text_config().vocab_size
        with outside_deepspeed():
            if own_size != students_size:
                model.resize_token_embeddings(students_size, mean_resizing=False)
                head = model.get_output_embeddings().weight.data
                head[own_size:] = head[:own_size].mean(0)
            self.quantizer.mend(model, under_dora=bool(self.model.adapter))
            teacher = with_saved_adapter(model, self.model.adapter)
        expose_head_bias(teacher)
        return teacher.eval().requires_grad_(False)

    def _check_vocabulary(self, theirs: dict[str, int], students: dict[str, int]) -> None:
        """Raise `UserError` unless each of the student's tokens has the same id for the teacher, who may know more."""
        differing = sorted((number, token) for token, number in students.items() if theirs.get(token) != number)
        if not differing:
            return
        _, first_token = differing[0]
        raise UserError(
            f"the teacher {self.settings.name} has another vocabulary: {len(differing):,} tokens differ, "
            f"such as {first_token!r}. Name a teacher of the student's family. Or let this one answer your prompts, "
            "and train on those replies with recipes.sft."
        )


def load_teacher(run: Run, student: torch.nn.Module) -> torch.nn.Module:
    """Load the run's teacher on this rank, with a head as large as the student's."""
    for component in run.components:
        if isinstance(component, Teacher):
            return component.load(run, student)
    raise UserError("this recipe needs a teacher. Name one with teacher.name=.")


def _with_teachers_keys(problem: str) -> str:
    """Return a message about the model to train, reworded to name the teacher's config keys."""
    return problem.replace("model.name", "teacher.name").replace("quantization.name", "teacher.quantization")
