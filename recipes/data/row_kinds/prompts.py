"""Prompts, for a recipe that samples its own replies. One without a reply is stored with only an end token."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.rows import Decode, Row, Section
from recipes.core.run import NO_LOSS
from recipes.data.examples import BrokenRow, Chat, Example, Marked, Remarks, UselessRow, split_chat
from recipes.data.formats.columns import Cells
from recipes.data.formats.definitions import CHAT_AND_REFERENCE, ONLY_A_PROMPT, Format
from recipes.data.row_kinds.completions import Completions
from recipes.data.tokenize.labels import TOO_LONG, DoesNotFit, Labeller, Tokenized, has_prompt, is_empty, texts_of

_OF_CHATS = ("messages", "prompt_completion", ONLY_A_PROMPT.name)
_GROUND_TRUTH = "ground_truth"


class CompletionsOrPrompts(Completions):
    name, can_pack = "completions or prompts", False
    own_formats: tuple[Format, ...] = (ONLY_A_PROMPT,)
    fields, imitates = ("prompt",), False

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        return row_format.name != ONLY_A_PROMPT.name and super().prefers(row_format, fields)

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        if isinstance(example, Chat | Marked) and _reference_of(example) is None:
            return _asked(example, labeller, config, remarks)
        return super().tokenize(example, labeller, config, remarks)

    def shows_a_good_reply(self, row: Row) -> bool:
        return has_reply(row)

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        return super().sections(row, decode) if has_reply(row) else _as_question(row, decode)


class Prompts(CompletionsOrPrompts):
    """A reply is only a reference, for the rewards. They get the row's other columns too."""

    name, hands_columns_on = "prompts", True
    own_formats = (CHAT_AND_REFERENCE, ONLY_A_PROMPT)
    reply_columns = (_GROUND_TRUTH, "answer")  # a worked solution is a poorer reference

    def check(self, config: DatasetConfig) -> Iterator[str]:
        yield from super().check(config)
        if config.train_on != "replies":
            yield f"dataset.train_on={config.train_on} is for SFT. Only sampled replies are learnt, so leave it out."

    def with_own_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """verl keeps the reference inside its column `reward_model`."""
        grader = row.get("reward_model")
        if isinstance(grader, Mapping) and _GROUND_TRUTH in grader:
            return {**row, _GROUND_TRUTH: row.get(_GROUND_TRUTH, grader[_GROUND_TRUTH])}
        return row

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        return row_format.name in _OF_CHATS[:2]

    def refusal(self, row_format: Format, fields: Collection[str]) -> str | None:
        fix = f"Use recipes.{'dpo' if row_format.is_pair else 'sft'}, or name the column: dataset.columns.prompt=YOURS"
        return None if row_format.name in _OF_CHATS else f"a recipe such as GRPO needs a prompt. {fix}"

    def beside_tokens(self, example: Example, cells: Cells) -> Row:
        assert isinstance(example, Chat | Marked)
        kept, reference = {str(name): value for name, value in cells.whole_row.items()}, _reference_of(example)
        if reference is not None and "completion" in cells:
            cells["completion"].note("is the reference for the rewards. dataset.columns.completion names another")
        if reference is None and kept.get("reference") not in (None, ""):
            reference = str(kept["reference"])
        try:
            text = json.dumps(kept | {"prompt": _for_rewards(example, cells), "reference": reference}, default=str)
        except (TypeError, ValueError) as error:
            raise BrokenRow(f"its columns cannot be kept for the rewards: {error}") from None
        return {"cells": list(text.encode())}

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        assert isinstance(example, Chat | Marked)
        return _asked(example, labeller, config, remarks)

    def metric_weights(self, row: Row) -> dict[str, int]:
        return dict.fromkeys(("entropy", "kl"), super().metric_weights(row)["entropy"])

    def loss_on(self, config: DatasetConfig, row_format: str) -> str | None:
        return "sampled replies"

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        reference = cells_of(row)["reference"]
        return [*_as_question(row, decode), *[Section("reference", [("chosen", str(reference))])] * bool(reference)]

    def texts(self, row: Row, decode: Decode) -> dict[str, str]:
        return {"prompt": decode(last_prompt(row)), "reference": cells_of(row)["reference"]}


COMPLETIONS_OR_PROMPTS, PROMPTS = CompletionsOrPrompts(), Prompts()


def last_prompt(row: Row) -> list[int]:
    """All that comes before a row's last reply."""
    return row["input_ids"][: len(row["labels"]) - row["labels"][::-1].index(NO_LOSS)]


def has_reply(row: Row) -> bool:
    return len(row["labels"]) - row["labels"].count(NO_LOSS) > 1


def cells_of(row: Row) -> dict[str, Any]:
    return json.loads(bytes(row["cells"]))


def _reference_of(example: Chat | Marked) -> str | None:
    if isinstance(example, Marked):
        if example.spans:
            return example.text[example.spans[-1][0] :]
        return None
    replies = [message for message in split_chat(example).replies if not is_empty(message)]
    return (replies[-1]["content"] or " ") if replies else None


def _plain_prompt(marked: Marked) -> str:
    if marked.spans:
        return marked.text[: marked.spans[-1][0]]
    return marked.text


def _for_rewards(example: Chat | Marked, cells: Cells) -> Any:
    """A reward gets the prompt as text where the row has it so, and else as messages."""
    if isinstance(example, Marked):
        return _plain_prompt(example)
    asked, opening, _ = split_chat(example)
    if isinstance(cells.peek("prompt").value, str) and "messages" not in cells and asked and not opening:
        return asked[-1]["content"]
    if opening:
        return [*asked, {"role": "assistant", "content": opening}]
    return asked


def _asked(example: Chat | Marked, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
    prompt, controls = _prompt_ids(example, labeller, config, remarks)
    length = len(prompt) + 1
    if length > labeller.max_length:
        raise DoesNotFit(TOO_LONG, length)
    reply = [*labeller.encoder.ids((_reference_of(example) or "").strip()), labeller.stop_token_id]
    reply = reply[: labeller.max_length - len(prompt)]
    return Tokenized([{"input_ids": prompt + reply, "labels": [NO_LOSS] * len(prompt) + reply}], length, controls)


def _prompt_ids(
    example: Chat | Marked, labeller: Labeller, config: DatasetConfig, remarks: Remarks
) -> tuple[list[int], set[str]]:
    """With the control tokens that the row's own text spells. Plain text is a chat only if it gets a system prompt."""
    if isinstance(example, Marked) and not config.system_prompt:
        if not _plain_prompt(example).strip():
            raise UselessRow("empty prompt")
        return labeller.after_bos(labeller.encoder.ids(_plain_prompt(example))), set()
    chat = example if isinstance(example, Chat) else Chat([{"role": "user", "content": _plain_prompt(example)}])
    asked, opening, _ = split_chat(chat)
    if not has_prompt(asked):
        raise UselessRow("empty prompt")
    asked = labeller.opened(asked, chat.tools, config, remarks)
    text = labeller.template.render(asked, chat.tools, add_generation_prompt=True, **chat.options) + opening
    return labeller.encoder.ids(text), labeller.encoder.controls_in(texts_of(asked))


def _as_question(row: Row, decode: Decode) -> list[Section]:
    return [Section(f"prompt, {len(last_prompt(row)):,} tokens", [("context", decode(last_prompt(row)))])]
