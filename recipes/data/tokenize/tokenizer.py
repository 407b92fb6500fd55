"""Load the tokenizer, and give it the chat template and the tokens that the run trains with and saves."""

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
    BORROWED_TEMPLATE_PATTERN,
    FIXED_DATE,
    QUESTION,
    REPLY,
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

_LOOKS_LIKE_A_CONTROL_TOKEN = re.compile(r"<\|[\w.]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|<(?:start|end)_of_\w+>")


@dataclass(frozen=True)
class Vocabulary:
    """A run's tokenizer with its chat template, its added tokens and, for rows with images, its image processor."""

    tokenizer: PreTrainedTokenizerBase
    template: ChatTemplate
    added: dict[str, int]  # the tokens that the model has yet to learn, with their ids
    notes: tuple[str, ...]  # what to tell the user about the template and the tokens
    vision: Vision | None = None


def load_vocabulary(
    config: ModelConfig, model: BaseModel, max_pixels: int | str | None = None, *, has_own_prompt: bool = False
) -> Vocabulary:
    """Load the model's tokenizer, set its chat template, and add the tokens that the template or the user needs.

    With `max_pixels`, the vocabulary takes images too. `has_own_prompt` says that the run sets `dataset.prompt`, which
    then replaces any that an earlier export wrote into the template.
    """
    tokenizer = load_tokenizer(config, model)
    vision = None
    if max_pixels:
        vision = Vision(model, tokenizer, max_pixels, trusted=config.trust_remote_code)
        if vision.chat_template and not _adapter_has_tokenizer(model):  # the tokenizer's template may know only text
            tokenizer.chat_template = vision.chat_template
    if has_own_prompt:
        remove_prompt_from_template(tokenizer)

    notes = []
    own_template = str(tokenizer.chat_template or "")
    new_template = config.chat_template
    if not new_template and not own_template:
        new_template = "plain"
    if new_template:
        tokenizer.chat_template = template_source(new_template)
        notes.append(f"chat template: {_describe_template(new_template, is_given=bool(config.chat_template))}")
    if fix_date(tokenizer):
        notes.append(f"the chat template's date is fixed at {FIXED_DATE:%Y-%m-%d}, in the saved tokenizer too")
    template = ChatTemplate(tokenizer, vision)

    controls = _controls_written(tokenizer, template)
    new_controls = []
    if new_template:
        new_controls = [token for token in controls if token not in own_template]
    added = _add_tokens(tokenizer, new_controls, config)
    if model.adapter:
        added = _tokens_of_earlier_adapter(tokenizer, model, added)
    if added:
        notes.append(f"tokens whose embeddings are trained: {' '.join(added)}")
    return Vocabulary(tokenizer, template, added, tuple(notes), vision)


def load_tokenizer(config: ModelConfig, model: BaseModel) -> PreTrainedTokenizerBase:
    """Load the tokenizer of the model's adapter if that has one, or else the model's. It pads with EOS if need be."""
    from transformers import AutoTokenizer

    source = model.name
    revision = model.revision
    if _adapter_has_tokenizer(model):
        source = str(model.adapter)
        revision = None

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


def _describe_template(template: str, *, is_given: bool) -> str:
    """Return the words for a note that says which chat template is used. `is_given` says that the config names it."""
    borrowed = BORROWED_TEMPLATE_PATTERN.match(template)
    if borrowed:
        return f"the {borrowed['lender']}'s, as the student has none"
    if is_jinja(template):
        return "the one that was given"
    if is_given:
        return template
    return f"{template}, as the model has none"


def _adapter_has_tokenizer(model: BaseModel) -> bool:
    """Return whether the tokenizer is to come from the model's adapter.

    A run always saves a tokenizer. So a run's adapter counts even without the files, and their loss becomes an error.
    """
    if not model.adapter:
        return False
    return is_run_folder(model.adapter.parent) or has_tokenizer(model.adapter)


def _controls_written(tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> list[str]:
    """Return the control tokens that the template writes, except BOS and EOS, which every model has learnt."""
    chat = [{"role": "system", "content": "Probe"}, QUESTION, REPLY]
    text = template.render(chat) + template.render([*chat, QUESTION], add_generation_prompt=True)

    written = _LOOKS_LIKE_A_CONTROL_TOKEN.findall(text)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and token.content.strip() and token.content in text:
            written.append(token.content)
    return [token for token in dict.fromkeys(written) if token not in (tokenizer.bos_token, tokenizer.eos_token)]


def _add_tokens(tokenizer: PreTrainedTokenizerBase, controls: list[str], config: ModelConfig) -> dict[str, int]:
    """Add `controls` as special tokens and `model.add_tokens` as plain ones, where new. Return the ids of them all."""
    known = set(tokenizer.get_added_vocab())
    tokenizer.add_tokens([token for token in controls if token not in known], special_tokens=True)
    tokenizer.add_tokens([token for token in config.add_tokens if token not in known and token not in controls])
    return {token: tokenizer.convert_tokens_to_ids(token) for token in (*controls, *config.add_tokens)}


def _tokens_of_earlier_adapter(
    tokenizer: PreTrainedTokenizerBase, model: BaseModel, wanted: dict[str, int]
) -> dict[str, int]:
    """Return the tokens, with their ids, whose embeddings the adapter that this run continues goes on training.

    The adapter has no place for more, so raise `UserError` if `wanted` has others. Where the adapter trains whole
    embedding layers, only the tokens that the base model has no rows for need anything done.
    """
    assert model.adapter
    adapter_config = json.loads((model.adapter / "adapter_config.json").read_bytes())
    trainable = adapter_config.get("trainable_token_indices") or []  # a list of ids, or one list for each layer

    ids = {id_ for id_ in model.adapter_token_ids if id_ >= (model.vocabulary_size or 0)}
    if isinstance(trainable, dict):
        for ids_of_layer in trainable.values():
            ids.update(ids_of_layer)
    else:
        ids.update(trainable)

    untrained = [token for token, id_ in wanted.items() if id_ not in ids and id_ not in model.adapter_token_ids]
    if untrained:
        raise UserError(
            f"the adapter that this run continues does not train {' '.join(untrained)}. Leave out model.add_tokens and "
            "model.chat_template, or merge that run with recipes.export and name the result."
        )
    sorted_ids = sorted(ids)
    return dict(zip(tokenizer.convert_ids_to_tokens(sorted_ids), sorted_ids, strict=True))
