"""Loads the tokenizer, and gives it the chat template and the tokens that the run trains with and saves."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.core.config import ModelConfig
from recipes.core.errors import UserError, first_line
from recipes.core.run import BaseModel
from recipes.data.tokenize.preamble import remove_prompt_from_template
from recipes.data.tokenize.template import (
    FIXED_DATE,
    QUESTION,
    REPLY,
    TEACHERS_TEMPLATE,
    ChatTemplate,
    fix_date,
    is_jinja,
    template_source,
)
from recipes.images.vision import Vision
from recipes.models.hub import reading_model
from recipes.models.peft_folder import has_tokenizer
from recipes.run_folder.folder import is_run_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LIKE_A_CONTROL_TOKEN = re.compile(r"<\|[\w.]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|<(?:start|end)_of_\w+>")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: PreTrainedTokenizerBase
    template: ChatTemplate
    added: dict[str, int]  # the tokens that the model has yet to learn, with their ids
    notes: tuple[str, ...]
    vision: Vision | None = None


def load_vocabulary(
    config: ModelConfig, model: BaseModel, max_pixels: int | str | None = None, *, has_own_prompt: bool = False
) -> Vocabulary:
    """With `max_pixels`, it takes images too. If the run `has_own_prompt`, an export's `dataset.prompt` gives way."""
    tokenizer, notes = load_tokenizer(config, model), []
    vision = Vision(model, tokenizer, max_pixels, trusted=config.trust_remote_code) if max_pixels else None
    if vision and vision.chat_template and not _has_own_tokenizer(model):  # the tokenizer's may know only text
        tokenizer.chat_template = vision.chat_template
    if has_own_prompt:
        remove_prompt_from_template(tokenizer)
    own_template = str(tokenizer.chat_template or "")
    name = config.chat_template or (None if own_template else "plain")
    if name:
        tokenizer.chat_template = template_source(name)
        notes.append(f"chat template: {_described(name, is_given=bool(config.chat_template))}")
    if fix_date(tokenizer):
        notes.append(f"the chat template's date is fixed at {FIXED_DATE:%Y-%m-%d}, in the saved tokenizer too")
    template = ChatTemplate(tokenizer, vision)

    known = set(tokenizer.get_added_vocab())
    controls = [token for token in _controls_written(tokenizer, template) if name and token not in own_template]
    tokenizer.add_tokens([token for token in controls if token not in known], special_tokens=True)
    tokenizer.add_tokens([token for token in config.add_tokens if token not in {*known, *controls}])
    added = {token: tokenizer.convert_tokens_to_ids(token) for token in (*controls, *config.add_tokens)}
    if model.adapter:
        added = _of_earlier_adapter(tokenizer, model, added)
    if added:
        notes.append(f"tokens whose embeddings are trained: {' '.join(added)}")
    return Vocabulary(tokenizer, template, added, tuple(notes), vision)


def _described(template: str, *, is_given: bool) -> str:
    if template.startswith(TEACHERS_TEMPLATE):
        return "the teacher's, as the student has none"
    if is_jinja(template):
        return "the one that was given"
    if is_given:
        return template
    return f"{template}, as the model has none"


def load_tokenizer(config: ModelConfig, model: BaseModel) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    source, revision = (str(model.adapter), None) if _has_own_tokenizer(model) else (model.name, model.revision)
    fix = "Copy the model's tokenizer files beside its config.json."
    try:
        with reading_model(source, revision, has_own_code=config.trust_remote_code):
            tokenizer = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=config.trust_remote_code
            )
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(f"the tokenizer of {source} cannot be loaded: {first_line(error)}\n{fix}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one where files are missing
        raise UserError(f"{source} has no tokenizer. {fix}")
    if tokenizer.eos_token is None:
        raise UserError(f"the tokenizer of {source} has no eos_token, so replies cannot end. Set one in its config.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _has_own_tokenizer(model: BaseModel) -> bool:
    """A run always saves one, so the loss of its files must not pass unseen."""
    return bool(model.adapter and (is_run_folder(model.adapter.parent) or has_tokenizer(model.adapter)))


def _of_earlier_adapter(tokenizer: PreTrainedTokenizerBase, model: BaseModel, asked: dict[str, int]) -> dict[str, int]:
    """It goes on training the tokens that it began with, and has no place for more.

    Where it trains whole layers, only the tokens that the base model has no rows for need anything done.
    """
    assert model.adapter
    named = json.loads((model.adapter / "adapter_config.json").read_bytes()).get("trainable_token_indices") or []
    beyond = {id_ for id_ in model.adapter_token_ids if id_ >= (model.vocabulary_size or 0)}
    ids = sorted(beyond.union(*named.values() if isinstance(named, dict) else [named]))
    new = [token for token, id_ in asked.items() if id_ not in (*ids, *model.adapter_token_ids)]
    if new:
        raise UserError(
            f"the adapter that this run continues does not train {' '.join(new)}. Leave out model.add_tokens and "
            "model.chat_template, or merge that run with recipes.export and name the result."
        )
    return dict(zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True))


def _controls_written(tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> list[str]:
    """The control tokens that the template writes, but for BOS and EOS, which every model has learnt."""
    chat = [{"role": "system", "content": "Probe"}, QUESTION, REPLY]
    text = template.render(chat) + template.render([*chat, QUESTION], add_generation_prompt=True)
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    written = [*_LIKE_A_CONTROL_TOKEN.findall(text), *(token for token in special if token.strip() and token in text)]
    return [token for token in dict.fromkeys(written) if token not in (tokenizer.bos_token, tokenizer.eos_token)]
