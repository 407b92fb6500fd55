"""What a GGUF file is tried on: held-out rows as training saw them, and chats that ask for each ability."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from recipes.core.rows import Row
from recipes.core.run import PAIR_COLUMNS
from recipes.data.examples import BrokenRow, Chat, Message
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.data.row_kinds.completions import first_learnt
from recipes.export.programs import CheckFailed
from recipes.inference.prompting import Prompter
from recipes.run_folder.finished_run import FinishedRun, reading_result
from recipes.run_folder.held_out import HELD_OUT, read_held_out
from recipes.run_folder.identity import digest_of

_MOST_ROWS, _MOST_SCORED, _LONGEST = 20, 400, 1024  # each token that is scored is a request to llama.cpp
_SLOT = "ProbeSlot"


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


ASKED = said("user", "What is 12 times 34?")
CHATS = {
    "plain chats": Chat([ASKED]),
    "system prompts": Chat([said("system", "Be brief."), ASKED]),
    "several turns": Chat([ASKED, said("assistant", "408."), said("user", "Danke, and twice that?")]),
}


@dataclass(frozen=True)
class Samples:
    rows: list[Row]  # each with a share of its tokens with loss
    chats: list[Chat]  # whose prompts are exactly those of held-out rows


def held_out_samples(run: FinishedRun, prompter: Prompter) -> Samples:
    with reading_result(run.folder / HELD_OUT):
        stored = read_held_out(run.folder) if run.holds_rows_out else []
    every = [(PAIRS if PAIR_COLUMNS[0] in row else COMPLETIONS).sequences(row)[0] for row in stored]
    short = [row for row in every if first_learnt(row) < _LONGEST]
    rows = short[:: -(-len(short) // _MOST_ROWS) or 1]
    prompts = [row["input_ids"][: first_learnt(row)] for row in rows]
    is_chat = prompter.tokenizer.chat_template and not run.learnt_plain_text
    chats = [chat for ids in prompts if is_chat and (chat := next(_chats_giving(ids, prompter), None))]
    trained_with = run.record.run.template_digest
    has_changed = trained_with not in (None, digest_of(prompter.tokenizer.chat_template))
    if is_chat and prompts and not chats and has_changed:
        raise CheckFailed(
            f"the chat template in {run.model_folder} has changed, and no longer gives the prompts of training."
        )
    ends = [first_learnt(row) + _MOST_SCORED // len(rows) for row in rows]
    return Samples(
        [{name: row[name][:end] for name in ("input_ids", "labels")} for row, end in zip(rows, ends, strict=True)],
        chats,
    )


def _chats_giving(ids: list[int], prompter: Prompter) -> Iterator[Chat]:
    """A run keeps only tokens, so the words are found between what the template writes around them."""
    text = prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    bare = Prompter(prompter.tokenizer, replace(prompter.rules, template=None))
    for roles in (["user"], ["system", "user"]):
        try:
            around = bare.text(Chat([said(role, _SLOT) for role in roles])).split(_SLOT)
            if match := re.fullmatch("(.*?)".join(map(re.escape, around)), text, re.DOTALL):
                chat = Chat([said(role, words) for role, words in zip(roles, match.groups(), strict=False)])
                # A control token among the words is one that the template no longer writes.
                has_control = any(
                    token in words for words in match.groups() for token in prompter.tokenizer.added_tokens_encoder
                )
                yield from [chat] * (prompter.ids(chat) == ids and not has_control)
        except BrokenRow:
            continue


def first_difference(ours: str, theirs: str) -> str:
    start = max(0, len(os.path.commonprefix([ours, theirs])) - 20)  # noqa: RUF071
    return f"training saw {ours[start : start + 80]!r}, and it sees {theirs[start : start + 80]!r}"
