"""Shows a group's best and worst reply now and then, and keeps them in samples.jsonl for the report."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from recipes.data.row_kinds.prompts import cells_of
from recipes.methods.rewards.calling import Attempt
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import SAMPLES, to_json
from recipes.system.secrets import hide_in_text
from recipes.terminal.console import say

_GROUPS_IN_A_RUN = 8
_CHARACTERS_KEPT = 2000
_CHARACTERS_SHOWN = 100


class _Reply(NamedTuple):
    reward: float
    text: str


class _Extremes(NamedTuple):
    """A group's best and worst reply, with any one of its attempts, which all have the group's row."""

    attempt: Attempt
    best: _Reply
    worst: _Reply


class SampleLog:
    """The samples.jsonl of a run's folder."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / SAMPLES

    def note(self, step: int, last_step: int, groups: list[list[Attempt]], totals: list[list[float]]) -> None:
        """At a few evenly spaced steps and the last, print and keep the group whose rewards differ most."""
        interval = math.ceil(last_step / _GROUPS_IN_A_RUN)
        if (step - 1) % interval != 0 and step != last_step:
            return
        widest = _widest_group(groups, totals)
        if widest is None:
            return

        origin = widest.attempt.origin
        prompt = cells_of(widest.attempt.row)["prompt"]
        if not isinstance(prompt, str):
            prompt = prompt[-1]["content"]
        prompt = hide_in_text(prompt)[-_CHARACTERS_KEPT:]  # a secret that is cut first is not recognised
        say(f"step {step}, {origin}: {_one_line(prompt)}", "dim")

        entry: dict[str, Any] = {"step": step, "origin": origin, "prompt": prompt}
        for word, reply in (("best", widest.best), ("worst", widest.worst)):
            say(f"  {word:5} {reply.reward:6.2f}  {_one_line(reply.text)}", "dim")
            entry[word] = reply._asdict()
        entries = [*self._entries_before(step), entry]
        write_whole(self._file, "".join(f"{to_json(one)}\n" for one in entries))

    def _entries_before(self, step: int) -> list[dict[str, Any]]:
        """Return the file's entries of earlier steps. Any later ones are from before a resume, and come again."""
        try:
            entries = [json.loads(line) for line in self._file.read_bytes().splitlines()]
            return [entry for entry in entries if entry["step"] < step]
        except (OSError, ValueError, KeyError, TypeError):
            return []


def _widest_group(groups: list[list[Attempt]], totals: list[list[float]]) -> _Extremes | None:
    """Return the extremes of the group whose best and worst reward lie furthest apart, or None if none has a reward."""
    candidates = []
    for attempts, rewards in zip(groups, totals, strict=True):
        replies = []
        for attempt, reward in zip(attempts, rewards, strict=True):
            if not math.isnan(reward):
                replies.append(_Reply(reward, hide_in_text(attempt.text)[:_CHARACTERS_KEPT]))
        if replies:
            candidates.append(_Extremes(attempts[0], best=max(replies), worst=min(replies)))
    return max(candidates, key=lambda group: group.best.reward - group.worst.reward, default=None)


def _one_line(text: str) -> str:
    """Return the start of a text on one line, with dots if more follows."""
    line = " ".join(text.split())
    if len(line) > _CHARACTERS_SHOWN:
        return line[:_CHARACTERS_SHOWN] + "..."
    return line
