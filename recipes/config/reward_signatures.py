"""Calls a user's reward function as its signature asks: in TRL's way, for all replies at once, or in verl's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

RewardFunction = Callable[..., Any]

_OF_THE_REPLIES = ("completions", "completions_without_thought", "completion_ids")
_ALWAYS_GIVEN = (*_OF_THE_REPLIES, "prompts", "reference", "trainer_state", "log_extra", "log_metric")
_VERLS_REPLY = "solution_str"
_OF_VERL = (_VERLS_REPLY, "ground_truth", "data_source", "extra_info")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def as_trl_calls_it(function: RewardFunction) -> RewardFunction:
    """Return a function that takes every keyword, and hands on those that `function` has a place for."""
    parameters = inspect.signature(function).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())

    def with_what_it_names(**given: Any) -> Any:
        return function(**{name: value for name, value in given.items() if takes_any or name in parameters})

    if _VERLS_REPLY in parameters:
        return functools.partial(_reply_by_reply, with_what_it_names)
    return with_what_it_names


def signature_problem(name: str, function: RewardFunction, columns: Collection[str]) -> str | None:
    """Say why the function cannot be called on rows with these columns, or return None if it can."""
    parameters = inspect.signature(function).parameters
    offered = {*_OF_VERL} if _VERLS_REPLY in parameters else {*_ALWAYS_GIVEN, *columns} - {"prompt"}
    unmet = [
        one.name
        for one in parameters.values()
        if one.default is one.empty
        and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        and not (one.kind in _BY_NAME and one.name in offered)
    ]
    sees_replies = any(
        one.name in (*_OF_THE_REPLIES, _VERLS_REPLY) or one.kind is one.VAR_KEYWORD for one in parameters.values()
    )
    if sees_replies and not unmet:
        return None
    fault = f"takes {', '.join(unmet)}, which it cannot be given by name" if unmet else "takes no replies"
    return (
        f"the reward {name} {fault}. Write it as `def {name}(completions, **columns)`, and return a number for each "
        f"reply. It may also name any of {', '.join(['prompts', 'reference', *columns])}."
    )


def text_of(completion: str | list[dict[str, str]]) -> str:
    if isinstance(completion, str):
        return completion
    return completion[0]["content"]


def _reply_by_reply(function: RewardFunction, **given: Any) -> list[Any]:
    """verl's functions score one reply, and may return the score in a dict beside other figures."""
    scores = []
    for at, completion in enumerate(given["completions"]):
        row = {name: given[name][at] for name in ("data_source", "extra_info", "reward_model") if name in given}
        grader = row.pop("reward_model", None)
        truth = grader.get("ground_truth") if isinstance(grader, Mapping) else given["reference"][at]
        score = function(**dict.fromkeys(_OF_VERL) | row | {_VERLS_REPLY: text_of(completion), "ground_truth": truth})
        scores.append(score["score"] if isinstance(score, Mapping) else score)
    return scores
