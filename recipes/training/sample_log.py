"""Shows a group's best and worst reply now and then, and keeps them in samples.jsonl for the report."""

from __future__ import annotations

import json
import math
from contextlib import suppress
from typing import Any

from recipes.data.row_kinds.prompts import cells_of
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import SAMPLES, to_json
from recipes.terminal.console import say
from recipes.training.rewarding import Attempt

_MOST, _KEPT, _SHOWN = 8, 2000, 100  # groups in a run, and characters of a text


class SampleLog:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._file = trainer, trainer.run.folder / SAMPLES

    def note(self, groups: list[list[Attempt]], totals: list[list[float]]) -> None:
        step, last = self._trainer.state.global_step + 1, self._trainer.state.max_steps
        if not self._trainer.args.should_save or ((step - 1) % math.ceil(last / _MOST) and step != last):
            return
        ranked = list(map(_ranked, groups, totals))
        rewarded = [at for at, replies in enumerate(ranked) if replies]
        if not rewarded:
            return
        widest = max(rewarded, key=lambda at: ranked[at][-1][0] - ranked[at][0][0])
        prompt, replies = (
            cells_of(groups[widest][0].row)["prompt"],
            {"best": ranked[widest][-1], "worst": ranked[widest][0]},
        )
        prompt = (prompt if isinstance(prompt, str) else prompt[-1]["content"])[-_KEPT:]
        say(f"step {step}, {groups[widest][0].origin}: {_line(prompt)}", "dim")
        for word, (reward, text) in replies.items():
            say(f"  {word:5} {reward:6.2f}  {_line(text)}", "dim")
        entry = {"step": step, "origin": groups[widest][0].origin, "prompt": prompt}
        entry |= {word: {"reward": reward, "text": text} for word, (reward, text) in replies.items()}
        write_whole(self._file, "".join(f"{to_json(one)}\n" for one in [*self._before(step), entry]))

    def _before(self, step: int) -> list[dict[str, Any]]:
        """After a resume, later steps are taken again."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return [entry for entry in map(json.loads, self._file.read_bytes().splitlines()) if entry["step"] < step]
        return []


def _ranked(group: list[Attempt], totals: list[float]) -> list[tuple[float, str]]:
    """The rewards and texts of the replies that got a reward, the worst first."""
    return sorted((total, one.text[:_KEPT]) for total, one in zip(totals, group, strict=True) if not math.isnan(total))


def _line(text: str) -> str:
    line = " ".join(text.split())
    return line[:_SHOWN] + "..." * (len(line) > _SHOWN)
