"""The inputs that a GGUF file is tried on: held-out rows as training saw them, and a chat for each feature."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, replace

from recipes.core.rows import Row
from recipes.core.run import PAIR_COLUMNS
from recipes.data.examples import BrokenRow, Chat, Message
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.data.row_kinds.completions import first_learnt
from recipes.export.programs import CheckFailed
from recipes.inference.prompting import Prompter
from recipes.run_folder.finished_run import FinishedRun, reading_saved_files
from recipes.run_folder.held_out import HELD_OUT, read_held_out
from recipes.run_folder.identity import digest_of

_MAX_ROWS = 20
_MAX_SCORED_TOKENS = 400  # in all rows together. Each takes a request to llama.cpp
_MAX_PROMPT_TOKENS = 1024
_PLACEHOLDER = "ProbeSlot"


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


QUESTION = _message("user", "What is 12 times 34?")
CHATS_BY_FEATURE = {
    "plain chats": Chat([QUESTION]),
    "system prompts": Chat([_message("system", "Be brief."), QUESTION]),
    "several turns": Chat([QUESTION, _message("assistant", "408."), _message("user", "Danke, and twice that?")]),
}


@dataclass(frozen=True)
class Samples:
    """Some of a run's held-out rows, as tokens to score and as chats to render."""

    rows: list[Row]  # each is cut off after the first tokens of its reply
    chats: list[Chat]  # each renders to exactly the prompt of a held-out row


def held_out_samples(run: FinishedRun, prompter: Prompter) -> Samples:
    """Return a few of the run's held-out rows, and the chats that their prompts were made from.

    Raise `CheckFailed` if the run's chat template was edited after training and gives none of those prompts any more.
    """
    rows = _choose_rows(run)
    chats = []
    if rows and prompter.tokenizer.chat_template and not run.learnt_plain_text:
        for row in rows:
            chat = _recover_chat(row["input_ids"][: first_learnt(row)], prompter)
            if chat:
                chats.append(chat)

        trained_digest = run.record.run.template_digest
        has_changed = trained_digest is not None and trained_digest != digest_of(prompter.tokenizer.chat_template)
        if has_changed and not chats:
            raise CheckFailed(
                f"the chat template in {run.model_folder} has changed, and no longer gives the prompts of training."
            )

    shortened: list[Row] = []
    for row in rows:
        end = first_learnt(row) + _MAX_SCORED_TOKENS // len(rows)
        shortened.append({"input_ids": row["input_ids"][:end], "labels": row["labels"][:end]})
    return Samples(shortened, chats)


def _choose_rows(run: FinishedRun) -> list[Row]:
    """Return evenly spaced held-out rows whose prompts are short. Of a preference pair, take the first sequence."""
    if not run.holds_rows_out:
        return []
    with reading_saved_files(run.folder / HELD_OUT):
        stored_rows = read_held_out(run.folder)

    rows = []
    for stored in stored_rows:
        kind = PAIRS if PAIR_COLUMNS[0] in stored else COMPLETIONS
        row = kind.sequences(stored)[0]
        if first_learnt(row) < _MAX_PROMPT_TOKENS:
            rows.append(row)
    stride = max(1, math.ceil(len(rows) / _MAX_ROWS))
    return rows[::stride]


def _recover_chat(prompt_ids: list[int], prompter: Prompter) -> Chat | None:
    """Return a chat of one question, perhaps after a system message, that renders to exactly these tokens, or None.

    A run stores only tokens, so the messages are found between the fixed texts that the template writes around them.
    """
    tokenizer = prompter.tokenizer
    text = tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
    without_dataset_prompt = Prompter(tokenizer, replace(prompter.rules, template=None))
    for roles in (["user"], ["system", "user"]):
        try:
            outline = without_dataset_prompt.text(Chat([_message(role, _PLACEHOLDER) for role in roles]))
            pattern = "(.*?)".join(re.escape(fixed) for fixed in outline.split(_PLACEHOLDER))
            match = re.fullmatch(pattern, text, re.DOTALL)
            if not match:
                continue
            contents = match.groups()
            chat = Chat([_message(role, content) for role, content in zip(roles, contents, strict=False)])
            # A control token inside a message is one that the template wrote in training, and no longer writes.
            has_control_token = any(_has_added_token(content, prompter) for content in contents)
            if prompter.ids(chat) == prompt_ids and not has_control_token:
                return chat
        except BrokenRow:
            continue
    return None


def _has_added_token(text: str, prompter: Prompter) -> bool:
    """Return whether the text contains any of the tokenizer's added tokens, such as <|im_end|>."""
    return any(token in text for token in prompter.tokenizer.added_tokens_encoder)


def first_difference(in_training: str, in_program: str) -> str:
    """Return a phrase for an error message that quotes both versions of a prompt around their first difference."""
    common_length = len(os.path.commonprefix([in_training, in_program]))  # noqa: RUF071
    start = max(0, common_length - 20)
    return f"training saw {in_training[start : start + 80]!r}, and it sees {in_program[start : start + 80]!r}"
