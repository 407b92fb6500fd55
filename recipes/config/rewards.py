"""`rewards=[...]`: the built-in ones, and functions in a user's file. All have TRL's signature."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.config.functions import find_function
from recipes.core.answers import as_json, final_number, is_exact
from recipes.core.config import expand_home
from recipes.core.errors import UserError, did_you_mean

_KNOWN = ("exact_match", "final_number", "valid_json", "regex:PATTERN", "length:TOKENS")


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    needs_reference: bool = False


def find_rewards(named: Sequence[str]) -> list[Reward]:
    """Two of one name are numbered."""
    found = list(map(_find, named))
    names = [reward.name for reward in found]
    return [
        Reward(f"{one.name}_{at}", one.function, one.needs_reference) if names.count(one.name) > 1 else one
        for at, one in enumerate(found, 1)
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
    if (file := file_in(named)) is None:
        return named
    return hashlib.sha256(Path(expand_home(file)).read_bytes()).hexdigest()[:16] + named.removeprefix(file)


def _find(named: str) -> Reward:
    if file_in(named):
        function = find_function("reward", named)
        return Reward(getattr(function, "__name__", "reward"), function)
    if named.startswith("["):  # Hydra could not read it as a list
        raise UserError(
            f"rewards={named} cannot be read. Quote a pattern inside the list: \"rewards=['regex:PATTERN']\""
        )
    match named.partition(":"):
        case "exact_match", "", _:
            return _built_in(named, lambda reply, reference, _: is_exact(reply, reference), needs_reference=True)
        case "final_number", "", _:
            return _built_in(named, _has_the_number, needs_reference=True)
        case "valid_json", "", _:
            return _built_in(named, lambda reply, *_: as_json(reply) is not None)
        case "regex", ":", pattern if pattern:
            try:
                search = re.compile(pattern).search
            except re.error as error:
                raise UserError(f"the reward {named} is no regular expression: {error}.") from None
            return _built_in("regex", lambda reply, *_: bool(search(reply)))
        case "length", ":", most if most.isdecimal() and 0 < len(most.lstrip("0")) < 9:
            return _built_in("length", lambda *row: min(1.0, int(most) / row[2]))
    raise UserError(
        f"{named} is not a reward.{did_you_mean(named, _KNOWN)} Use {', '.join(_KNOWN)} or FILE.py:FUNCTION."
    )


def _built_in(name: str, judge: Callable[[str, str, int], Any], *, needs_reference: bool = False) -> Reward:
    """`judge` takes a reply, its reference and its tokens. A row that lacks a reference which it needs gets none."""

    def function(completions: list[Any], completion_ids: list[Any], **columns: Any) -> list[Any]:
        texts = (one if isinstance(one, str) else one[0]["content"] for one in completions)
        rows = zip(texts, columns["reference"], map(len, completion_ids), strict=True)
        return [None if needs_reference and not row[1] else judge(*row) for row in rows]

    return Reward(name, function, needs_reference)


def _has_the_number(reply: str, reference: str, _: int) -> bool | None:
    return None if (number := final_number(reference)) is None else final_number(reply) == number
