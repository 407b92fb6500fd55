"""Prompts, for a recipe that samples its own replies. A row with no reply is stored with an end token as its reply."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.rows import Decode, Row, Section
from recipes.core.run import NO_LOSS
from recipes.data.examples import BrokenRow, Chat, Example, MarkedText, Remarks, UselessRow, split_chat
from recipes.data.formats.columns import Cells
from recipes.data.formats.definitions import CHAT_AND_REFERENCE, ONLY_A_PROMPT, Format
from recipes.data.row_kinds.completions import Completions, prompt_and_reply
from recipes.data.tokenize.labels import TOO_LONG, DoesNotFit, Labeller, Tokenized, has_prompt, is_empty, texts_of

_FORMATS_WITH_REPLY = ("messages", "prompt_completion")
_FORMATS_WITH_PROMPT = (*_FORMATS_WITH_REPLY, ONLY_A_PROMPT.name)
_GROUND_TRUTH = "ground_truth"


class CompletionsOrPrompts(Completions):
    """Completions, among which a row may also be a prompt without a reply. Distillation trains on these."""

    name = "completions or prompts"
    can_pack = False
    own_formats: tuple[Format, ...] = (ONLY_A_PROMPT,)
    fields = ("prompt",)
    imitates = False

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        """Prefer the formats that completions prefer, so that a row is a bare prompt only if it fits nothing else."""
        return row_format.name != ONLY_A_PROMPT.name and super().prefers(row_format, fields)

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        """Tokenize an example without a reply as a prompt, and any other example as a completion."""
        if isinstance(example, Chat | MarkedText) and _reference_of(example) is None:
            return _tokenize_as_prompt(example, labeller, config, remarks)
        return super().tokenize(example, labeller, config, remarks)

    def shows_a_good_reply(self, row: Row) -> bool:
        return has_reply(row)

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        """Return the row's text for a preview: as a completion if it has a reply, and else as a prompt."""
        if has_reply(row):
            return super().sections(row, decode)
        return [_prompt_section(row, decode)]


class Prompts(CompletionsOrPrompts):
    """Prompts whose sampled replies are scored by reward functions, as in GRPO.

    A row's own reply is only a reference for the rewards. The rewards get the row's other columns too.
    """

    name = "prompts"
    hands_columns_on = True
    own_formats = (CHAT_AND_REFERENCE, ONLY_A_PROMPT)
    reply_columns = (_GROUND_TRUTH, "answer")  # these come first, as a worked solution is a poorer reference

    def check(self, config: DatasetConfig) -> Iterator[str]:
        """Yield a message for each dataset setting that has no meaning for prompts."""
        yield from super().check(config)
        if config.train_on != "replies":
            yield f"dataset.train_on={config.train_on} is for SFT. Only sampled replies are learnt, so leave it out."

    def with_own_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row with a column `ground_truth`, if it has one inside `reward_model`, as verl's datasets do."""
        reward_model = row.get("reward_model")
        if isinstance(reward_model, Mapping) and _GROUND_TRUTH in reward_model:
            return {**row, _GROUND_TRUTH: row.get(_GROUND_TRUTH, reward_model[_GROUND_TRUTH])}
        return row

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        """Prefer the formats that have a reply, which then serves as the reference."""
        return row_format.name in _FORMATS_WITH_REPLY

    def refusal(self, row_format: Format, fields: Collection[str]) -> str | None:
        """Return why rows of this format cannot be used, with a recipe that could use them. Return None if they can."""
        if row_format.name in _FORMATS_WITH_PROMPT:
            return None
        other_recipe = "recipes.dpo" if row_format.is_pair else "recipes.sft"
        fix = f"Use {other_recipe}, or name the column: dataset.columns.prompt=YOURS"
        return f"a recipe such as GRPO needs a prompt. {fix}"

    def beside_tokens(self, example: Example, cells: Cells) -> Row:
        """Return the column `cells`, which holds all that the rewards get: the row's columns, prompt and reference.

        Every stored column is a list of integers, so this one has the bytes of a JSON object. `cells_of` reads it.
        """
        assert isinstance(example, Chat | MarkedText)
        columns = {str(name): value for name, value in cells.whole_row.items()}
        reference = _reference_of(example)
        if reference is not None and "completion" in cells:
            cells["completion"].note("is the reference for the rewards. dataset.columns.completion names another")
        if reference is None and columns.get("reference") not in (None, ""):
            reference = str(columns["reference"])

        try:
            for_rewards = columns | {"prompt": _prompt_for_rewards(example, cells), "reference": reference}
            as_json = json.dumps(for_rewards, default=str)
        except (TypeError, ValueError) as error:
            raise BrokenRow(f"its columns cannot be kept for the rewards: {error}") from None
        return {"cells": list(as_json.encode())}

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        """Tokenize the example as a prompt, followed by as much of its reference as fits."""
        assert isinstance(example, Chat | MarkedText)
        return _tokenize_as_prompt(example, labeller, config, remarks)

    def metric_weights(self, row: Row) -> dict[str, int]:
        """Return, for each metric that is a mean over tokens, the number of the row's tokens that it covers."""
        tokens = super().metric_weights(row)["entropy"]
        return {"entropy": tokens, "kl": tokens}

    def loss_on(self, config: DatasetConfig, row_format: str) -> str | None:
        """Say in words which tokens carry loss."""
        return "sampled replies"

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        """Return a preview's section for the prompt, and another for the reference if the row has one."""
        sections = [_prompt_section(row, decode)]
        reference = cells_of(row)["reference"]
        if reference:
            sections.append(Section("reference", [("chosen", str(reference))]))
        return sections

    def texts(self, row: Row, decode: Decode) -> dict[str, str]:
        """Return the row's prompt and reference, for a preview's JSON."""
        return {"prompt": decode(last_prompt(row)), "reference": cells_of(row)["reference"]}


COMPLETIONS_OR_PROMPTS = CompletionsOrPrompts()
PROMPTS = Prompts()


def last_prompt(row: Row) -> list[int]:
    """Return all the tokens that come before the row's last reply."""
    labels = row["labels"]
    reply_length = labels[::-1].index(NO_LOSS)
    return row["input_ids"][: len(labels) - reply_length]


def has_reply(row: Row) -> bool:
    """Return whether the row has a reply of its own. A bare prompt has loss on one token only, its end token."""
    tokens_with_loss = len(row["labels"]) - row["labels"].count(NO_LOSS)
    return tokens_with_loss > 1


def cells_of(row: Row) -> dict[str, Any]:
    """Return the original columns of a tokenized `PROMPTS` row, with its `prompt` and `reference`, for the rewards."""
    return json.loads(bytes(row["cells"]))


def _reference_of(example: Chat | MarkedText) -> str | None:
    """Return the text of the example's last reply, or None if it has no reply."""
    if isinstance(example, MarkedText):
        if not example.spans:
            return None
        reply_start, _ = example.spans[-1]
        return example.text[reply_start:]

    replies = [message for message in split_chat(example).replies if not is_empty(message)]
    if not replies:
        return None
    return replies[-1]["content"] or " "  # a reply that only calls a tool has no text, but is still a reply


def _plain_prompt(marked: MarkedText) -> str:
    """Return the text before the last span that carries loss, or all of the text if no span does."""
    if not marked.spans:
        return marked.text
    reply_start, _ = marked.spans[-1]
    return marked.text[:reply_start]


def _prompt_for_rewards(example: Chat | MarkedText, cells: Cells) -> Any:
    """Return the prompt as a reward function gets it: as text if the row gave it as text, and else as messages."""
    if isinstance(example, MarkedText):
        return _plain_prompt(example)

    asked, opening, _ = split_chat(example)
    was_given_as_text = isinstance(cells.peek("prompt").value, str) and "messages" not in cells
    if opening:
        return [*asked, {"role": "assistant", "content": opening}]
    if was_given_as_text and asked:
        return asked[-1]["content"]
    return asked


def _tokenize_as_prompt(
    example: Chat | MarkedText, labeller: Labeller, config: DatasetConfig, remarks: Remarks
) -> Tokenized:
    """Return one sequence: the prompt, and then with loss as much of the reference and the stop token as fits.

    Raise `DoesNotFit` if the prompt leaves no room for even one token of a reply.
    """
    prompt, controls = _encode_prompt(example, labeller, config, remarks)
    min_length = len(prompt) + 1
    if min_length > labeller.max_length:
        raise DoesNotFit(TOO_LONG, min_length)

    reference = _reference_of(example) or ""
    reply = [*labeller.encoder.ids(reference.strip()), labeller.stop_token_id]
    room = labeller.max_length - len(prompt)
    return Tokenized([prompt_and_reply(prompt, reply[:room])], min_length, controls)


def _encode_prompt(
    example: Chat | MarkedText, labeller: Labeller, config: DatasetConfig, remarks: Remarks
) -> tuple[list[int], set[str]]:
    """Return the tokens that the model continues, and the control tokens that the row's own text spells out.

    Plain text is put into the chat template only if there is a system prompt to go with it.
    """
    if isinstance(example, Chat):
        chat = example
    elif config.system_prompt:
        chat = Chat([{"role": "user", "content": _plain_prompt(example)}])
    else:
        text = _plain_prompt(example)
        if not text.strip():
            raise UselessRow("empty prompt")
        return labeller.with_bos(labeller.encoder.ids(text)), set()

    asked, opening, _ = split_chat(chat)
    if not has_prompt(asked):
        raise UselessRow("empty prompt")
    asked = labeller.with_system_prompt(asked, chat.tools, config, remarks)
    text = labeller.template.render(asked, chat.tools, add_generation_prompt=True, **chat.options) + opening
    return labeller.encoder.ids(text), labeller.encoder.controls_in(texts_of(asked))


def _prompt_section(row: Row, decode: Decode) -> Section:
    """Return a preview's section that shows all that comes before the row's last reply."""
    prompt = last_prompt(row)
    return Section(f"prompt, {len(prompt):,} tokens", [("context", decode(prompt))])
