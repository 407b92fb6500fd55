"""Finds the reward that a name means: a built-in one, or a function in a user's file."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from recipes.answers.comparing import as_json, final_answers_match, is_exact_match
from recipes.answers.thoughts import split_thought
from recipes.config.functions import find_function
from recipes.core.config import reward_file
from recipes.core.errors import UserError, did_you_mean
from recipes.methods.rewards.signatures import RewardFunction, as_trl_calls_it, text_of

_BUILT_IN = ("exact_match", "final_number", "valid_json", "regex:PATTERN", "length:TOKENS")
_MOST_DIGITS = 8  # of the number in `length:TOKENS`
NAME_THE_REWARDS = (
    f"name the rewards, as in 'rewards=[final_number]'. There are {', '.join(_BUILT_IN)} and FILE.py:FUNCTION."
)


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunction  # takes any keyword, as TRL passes them, and returns a value for each reply
    applies_to: Callable[[str | None], bool] | None = None  # whether it can judge by a reference, if it needs one
    as_written: RewardFunction | None = None  # the function itself, if it is from a user's file


def find_rewards(named: Sequence[str]) -> list[Reward]:
    """Return the rewards that these names mean. Those that share a name get their position added to it."""
    rewards = [find_reward(one) for one in named]
    uses = Counter(reward.name for reward in rewards)
    for index, reward in enumerate(rewards):
        if uses[reward.name] > 1:
            rewards[index] = replace(reward, name=f"{reward.name}_{index + 1}")
    return rewards


def find_reward(named: str) -> Reward:
    """Return the reward that a name such as `length:100` or `mine.py:polite` means, or raise `UserError`."""
    if reward_file(named):
        function = find_function("reward", named)
        return Reward(getattr(function, "__name__", "reward"), as_trl_calls_it(function), as_written=function)
    if named == "exact_match":
        return _judged_by_reference(named, is_exact_match)
    if named == "final_number":
        return _judged_by_reference(named, final_answers_match)
    if named == "valid_json":
        return Reward(named, _valid_json)

    kind, _, argument = named.partition(":")
    if kind == "regex" and argument:
        try:
            return Reward("regex", functools.partial(_has_pattern, re.compile(argument)))
        except re.error as error:
            raise UserError(f"the reward {named} is no regular expression: {error}.") from None
    if kind == "length" and argument.isdecimal() and 1 <= len(argument.lstrip("0")) <= _MOST_DIGITS:
        return Reward("length", functools.partial(_is_short, int(argument)))

    if named.startswith("["):  # Hydra could not read it as a list
        fix = "Quote a pattern inside the list: \"rewards=['regex:PATTERN']\""
        raise UserError(f"rewards={named} cannot be read. {fix}")
    fix = f"Use {', '.join(_BUILT_IN)} or FILE.py:FUNCTION."
    raise UserError(f"{named} is not a reward.{did_you_mean(named, _BUILT_IN)} {fix}")


def _judged_by_reference(name: str, judge: Callable[[str, str], bool | None]) -> Reward:
    """Return a reward that calls `judge` with each reply and its row's reference, both without their thoughts.

    A row gets no reward if it has no reference, or one that `judge` returns None for.
    """

    def reward_of(reply: str, reference: str | None) -> bool | None:
        if not reference:
            return None
        return judge(reply, split_thought(reference).answer)

    def function(completions_without_thought: list[str], reference: list[str | None], **_: Any) -> list[bool | None]:
        return [reward_of(reply, due) for reply, due in zip(completions_without_thought, reference, strict=True)]

    return Reward(name, function, applies_to=lambda reference: reward_of("", reference) is not None)


def _valid_json(completions_without_thought: list[str], **_: Any) -> list[bool]:
    """Return for each reply whether it is JSON."""
    return [as_json(reply) is not None for reply in completions_without_thought]


def _has_pattern(pattern: re.Pattern[str], completions: list[Any], **_: Any) -> list[bool]:
    """Return for each reply whether the pattern is in it. The thought is searched too, since many check for one."""
    return [bool(pattern.search(text_of(completion))) for completion in completions]


def _is_short(most_tokens: int, completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Return 1 for each reply of up to `most_tokens`, and less in proportion for a longer one."""
    return [min(1.0, most_tokens / len(ids)) for ids in completion_ids]
