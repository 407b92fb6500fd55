"""The rewards as a part of a run: their checks, and what they add to its identity."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from recipes.core.config import Config, expand_home, reward_file
from recipes.core.errors import UserError
from recipes.core.figures import Obstacle
from recipes.core.plugin import Plugin
from recipes.core.run import Component, PreparedData, Run
from recipes.data.row_kinds.prompts import cells_of
from recipes.methods.rewards.functions import Reward, find_reward, find_rewards
from recipes.methods.rewards.obstacles import Log, find_obstacle
from recipes.methods.rewards.signatures import signature_problem


@dataclass(frozen=True)
class Rewards(Component):
    key = "rewards"

    named: tuple[str, ...]  # as the user wrote them

    @classmethod
    def is_named_in(cls, config: Config) -> bool:
        return bool(config.rewards)

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        """Yield each reward that cannot be found, and a problem if `train.reward_weights` does not match them."""
        for named in config.rewards:
            try:
                find_reward(named)
            except UserError as error:
                yield from error.problems
        weights = config.trainer_settings.get("reward_weights")
        if weights and len(weights) != len(config.rewards):
            yield f"train.reward_weights needs a number for each of the {len(config.rewards)} rewards."

    @classmethod
    def find(cls, config: Config, plugins: Iterable[Plugin] = ()) -> Rewards:
        return cls(tuple(config.rewards))

    @classmethod
    def check_rows(cls, config: Config, data: PreparedData) -> Iterator[str]:
        """Refuse a reward that cannot be given on these rows, and warn of one that passes over some of them."""
        if "cells" not in data.train.column_names:  # only prompts keep their columns for the rewards
            return
        references: Counter[str | None] = Counter()
        columns: dict[str, None] = {}  # in the order in which they are met
        for row in data.train.select_columns("cells"):
            cells = cells_of(row)
            references[cells.pop("reference")] += 1
            cells.pop("prompt")
            columns.update(dict.fromkeys(cells))

        for reward in find_rewards(config.rewards):
            if reward.as_written:
                problem = signature_problem(reward.name, reward.as_written, columns)
                if problem:
                    raise UserError(problem)
            yield from _rows_passed_over(reward, references)

    def identity(self) -> list[str]:
        return [_digest(named) for named in self.named]

    def obstacle(self, run: Run, log: Log) -> Obstacle | None:
        return find_obstacle(run, log)

    def panel_line(self) -> tuple[str, str]:
        return ", ".join(self.named), ""


def _rows_passed_over(reward: Reward, references: Counter[str | None]) -> Iterator[str]:
    """Warn of the rows whose reference a reward cannot judge by, and refuse the reward if that is all of them."""
    if reward.applies_to is None:
        return
    passed_over = sum(rows for reference, rows in references.items() if not reward.applies_to(reference))
    if passed_over == references.total():
        found = ", and none of them is a number" if any(references) else ""
        fix = "Name its column: dataset.columns.completion=YOURS"
        raise UserError(f"the reward {reward.name} needs each row's answer{found}. {fix}")
    if passed_over:
        yield (
            f"the reward {reward.name} is not given on {passed_over:,} of {references.total():,} rows, "
            "whose answer is missing or is not of its kind."
        )


def _digest(named: str) -> str:
    """Return a reward's name with any file replaced by a hash of its code, so that moving the file changes nothing."""
    file = reward_file(named)
    if file is None:
        return named
    code = Path(expand_home(file)).read_bytes()
    return hashlib.sha256(code).hexdigest()[:16] + named.removeprefix(file)
