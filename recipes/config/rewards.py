"""`rewards=[...]`: the built-in ones, and functions in a user's file."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipes.answers.comparing import as_json, has_final_answer_of, is_exact
from recipes.answers.thoughts import part_reply
from recipes.config.functions import find_function
from recipes.config.reward_signatures import RewardFunction, as_trl_calls_it, text_of
from recipes.core.config import expand_home
from recipes.core.errors import UserError, did_you_mean

_KNOWN = ("exact_match", "final_number", "valid_json", "regex:PATTERN", "length:TOKENS")


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunction  # which takes any keyword
    applies_to: Callable[[str | None], bool] | None = None  # whether it can judge by a reference, if it needs one
    as_written: RewardFunction | None = None  # in a user's file


def find_rewards(named: Sequence[str]) -> list[Reward]:
    """Two of one name are numbered."""
    found = list(map(_find, named))
    names = [reward.name for reward in found]
    return [
        replace(one, name=f"{one.name}_{at}") if names.count(one.name) > 1 else one for at, one in enumerate(found, 1)
    ]


def reward_problems(named: Sequence[str]) -> Iterator[str]:
    if not named:
        yield f"name the rewards, as in 'rewards=[final_number]'. There are {', '.join(_KNOWN)} and FILE.py:FUNCTION."
    for one in named:
        try:
            _find(one)
        except UserError as error:
            yield from error.problems


def file_in(named: str) -> str | None:
    """The file whose code it would run."""
    match = re.fullmatch(r"(?!regex:)(.+\.py)(:\w+)?", named, re.DOTALL)
    return match[1] if match else None


def reward_digest(named: str) -> str:
    """Changes with a file's code, but not with its place."""
    file = file_in(named)
    if file is None:
        return named
    return hashlib.sha256(Path(expand_home(file)).read_bytes()).hexdigest()[:16] + named.removeprefix(file)


def _find(named: str) -> Reward:
    if file_in(named):
        function = find_function("reward", named)
        return Reward(getattr(function, "__name__", "reward"), as_trl_calls_it(function), as_written=function)
    if named.startswith("["):  # Hydra could not read it as a list
        raise UserError(
            f"rewards={named} cannot be read. Quote a pattern inside the list: \"rewards=['regex:PATTERN']\""
        )
    match named.partition(":"):
        case "exact_match", "", _:
            return _of_the_answer(named, is_exact)
        case "final_number", "", _:
            return _of_the_answer(named, has_final_answer_of)
        case "valid_json", "", _:
            return Reward(named, _valid_json)
        case "regex", ":", pattern if pattern:
            try:
                return Reward("regex", functools.partial(_has_pattern, re.compile(pattern)))
            except re.error as error:
                raise UserError(f"the reward {named} is no regular expression: {error}.") from None
        case "length", ":", most if most.isdecimal() and 0 < len(most.lstrip("0")) < 9:
            return Reward("length", functools.partial(_is_short, int(most)))
    raise UserError(
        f"{named} is not a reward.{did_you_mean(named, _KNOWN)} Use {', '.join(_KNOWN)} or FILE.py:FUNCTION."
    )


def _of_the_answer(name: str, judge: Callable[[str, str], bool | None]) -> Reward:
    """`judge` takes a reply and its reference, both without their thoughts. A row without a reference gets none."""

    def function(completions_without_thought: list[str], reference: list[str | None], **_: Any) -> list[bool | None]:
        return [
            judge(reply, part_reply(due).answer) if due else None
            for reply, due in zip(completions_without_thought, reference, strict=True)
        ]

    def applies_to(reference: str | None) -> bool:
        return function([""], [reference]) != [None]

    return Reward(name, function, applies_to)


def _valid_json(completions_without_thought: list[str], **_: Any) -> list[bool]:
    return [as_json(reply) is not None for reply in completions_without_thought]


def _has_pattern(pattern: re.Pattern[str], completions: list[Any], **_: Any) -> list[bool]:
    """It sees the thought too, since it often checks that there is one."""
    return [bool(pattern.search(text_of(completion))) for completion in completions]


def _is_short(most: int, completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [min(1.0, most / len(ids)) for ids in completion_ids]
