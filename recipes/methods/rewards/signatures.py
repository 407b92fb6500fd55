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
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def as_trl_calls_it(function: RewardFunction) -> RewardFunction:
    """Return a function that takes every keyword, and hands on those that `function` has a place for."""
    parameters = inspect.signature(function).parameters
    takes_any = _takes_any_keyword(parameters)

    def with_what_it_names(**given: Any) -> Any:
        return function(**{name: value for name, value in given.items() if takes_any or name in parameters})

    if _VERLS_REPLY in parameters:
        return functools.partial(_reply_by_reply, with_what_it_names)
    return with_what_it_names


def signature_problem(name: str, function: RewardFunction, columns: Collection[str]) -> str | None:
    """Say why the function cannot be called on rows with these columns, or return None if it can."""
    parameters = inspect.signature(function).parameters
    if _VERLS_REPLY in parameters:
        offered = set(_OF_VERL)
    else:
        offered = {*_ALWAYS_GIVEN, *columns} - {"prompt"}

    unmet = []
    for parameter in parameters.values():
        is_required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
        is_given = parameter.kind in _BY_NAME and parameter.name in offered
        if is_required and not is_given:
            unmet.append(parameter.name)
    names_replies = not parameters.keys().isdisjoint((*_OF_THE_REPLIES, _VERLS_REPLY))

    if unmet:
        fault = f"takes {', '.join(unmet)}, which it cannot be given by name"
    elif not (names_replies or _takes_any_keyword(parameters)):
        fault = "takes no replies"
    else:
        return None
    return (
        f"the reward {name} {fault}. Write it as `def {name}(completions, **columns)`, and return a number for each "
        f"reply. It may also name any of {', '.join(['prompts', 'reference', *columns])}."
    )


def text_of(completion: str | list[dict[str, str]]) -> str:
    """Return the text of a reply, which a reward gets either as text or as a list of one message."""
    if isinstance(completion, str):
        return completion
    return completion[0]["content"]


def _takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _reply_by_reply(function: RewardFunction, **given: Any) -> list[Any]:
    """Call a function that is written for verl on each reply, and return the scores.

    Such a function scores one reply, and may return the score in a dict beside other figures.
    """
    scores = []
    for index, completion in enumerate(given["completions"]):
        row = {name: given[name][index] for name in ("data_source", "extra_info", "reward_model") if name in given}
        grader = row.get("reward_model")
        truth = grader.get("ground_truth") if isinstance(grader, Mapping) else given["reference"][index]
        score = function(
            solution_str=text_of(completion),
            ground_truth=truth,
            data_source=row.get("data_source"),
            extra_info=row.get("extra_info"),
        )
        if isinstance(score, Mapping):
            score = score["score"]
        scores.append(score)
    return scores
