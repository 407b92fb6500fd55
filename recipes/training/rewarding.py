"""Gives replies their rewards, by calling each function as TRL would."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recipes.config.rewards import Reward
from recipes.core.errors import RunError, first_line
from recipes.core.rows import Row
from recipes.data.row_kinds.prompts import cells_of


class Attempt(NamedTuple):
    row: Row
    origin: str
    text: str
    ids: list[int]


def rewards_of(rewards: Sequence[Reward], attempts: Sequence[Attempt], **of_trainer: Any) -> list[list[float]]:
    """For each attempt, each reward. NaN is for one that does not apply, which a function says by None."""
    if not attempts:
        return []
    return list(map(list, zip(*(_named_if_failing(reward, attempts, of_trainer) for reward in rewards), strict=True)))


def _named_if_failing(reward: Reward, attempts: Sequence[Attempt], of_trainer: Mapping[str, Any]) -> list[float]:
    """A function takes many rows at once. If it fails, it gets them one by one, to show which it fails on."""
    try:
        return _values(reward, attempts, of_trainer)
    except Exception as error:
        where, cause = f"one of the rows from {attempts[0].origin} on", error
    for origin, group in itertools.groupby(attempts, lambda attempt: attempt.origin):
        try:
            _values(reward, list(group), of_trainer)
        except Exception as error:
            where, cause = origin, error
            break
    raise RunError(
        f"the reward {reward.name} failed on {where}, with {type(cause).__name__}: {first_line(cause)}"
    ) from cause


def _values(reward: Reward, attempts: Sequence[Attempt], of_trainer: Mapping[str, Any]) -> list[float]:
    rows = [cells_of(attempt.row) for attempt in attempts]
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(itertools.chain(*rows))}
    prompts = columns.pop("prompt")
    completions = [
        attempt.text if isinstance(prompt, str) else [{"role": "assistant", "content": attempt.text}]
        for attempt, prompt in zip(attempts, prompts, strict=True)
    ]
    of_replies = {"prompts": prompts, "completions": completions, "completion_ids": [one.ids for one in attempts]}
    unused = {"trainer_state": None, "log_extra": _ignore, "log_metric": _ignore}
    values = reward.function(**columns | unused | dict(of_trainer) | of_replies)
    values = list(asyncio.run(values) if inspect.iscoroutine(values) else values)
    if len(values) != len(attempts):
        raise ValueError(f"it returned {len(values):,} values for {len(attempts):,} replies")
    if wrong := [value for value in values if value is not None and not math.isfinite(value)]:
        raise ValueError(f"it returned {wrong[0]}. Return None where a reward does not apply")
    return [math.nan if value is None else float(value) for value in values]


def _ignore(*_: Any, **__: Any) -> None:
    pass
