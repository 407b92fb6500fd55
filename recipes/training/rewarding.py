"""Gives replies their rewards, by calling each function as TRL would."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.answers.thoughts import END_OF_PROMPT, part_reply
from recipes.config.rewards import Reward
from recipes.core.errors import USER_CODE_FAILURES, RunError, described
from recipes.core.rows import Row
from recipes.data.row_kinds.prompts import cells_of, last_prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Attempt(NamedTuple):
    row: Row
    origin: str
    text: str
    without_thought: str
    without_controls: str  # as TRL gives it, and so as a user's function expects it
    ids: list[int]


def attempt_of(
    row: Row, origin: str, ids: list[int], tokenizer: PreTrainedTokenizerBase, stops: Collection[int]
) -> Attempt:
    """Turn a reply's tokens into what the rewards are given, in training and in `evaluate` alike."""
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    before_stop = list(itertools.takewhile(lambda token: token not in stops, ids))
    text = decode(before_stop)
    without_thought = part_reply(text, decode(last_prompt(row)[-END_OF_PROMPT:])).answer
    return Attempt(row, origin, text, without_thought, decode(before_stop, skip_special_tokens=True), ids)


def rewards_of(rewards: Sequence[Reward], attempts: Sequence[Attempt], **of_trainer: Any) -> list[list[float]]:
    """For each attempt, each reward. NaN is for one that does not apply, which a function says by None."""
    if not attempts:
        return []
    return list(map(list, zip(*(_named_if_failing(reward, attempts, of_trainer) for reward in rewards), strict=True)))


def _named_if_failing(reward: Reward, attempts: Sequence[Attempt], of_trainer: Mapping[str, Any]) -> list[float]:
    """A function takes many rows at once. If it fails, it gets them one by one, to show which it fails on."""
    try:
        return _values(reward, attempts, of_trainer)
    except USER_CODE_FAILURES as error:
        where, cause = f"one of the rows from {attempts[0].origin} on", error
    for origin, group in itertools.groupby(attempts, lambda attempt: attempt.origin):
        try:
            _values(reward, list(group), of_trainer)
        except USER_CODE_FAILURES as error:
            where, cause = origin, error
            break
    lines = [f"the reward {reward.name} failed on {where}, with {described(cause)}", *_hints(cause, attempts[0])]
    raise RunError("\n".join(lines)) from cause


def _hints(error: BaseException, attempt: Attempt) -> Iterator[str]:
    """Tell a function that took text for messages, or messages for text, which form its replies have."""
    are_text = isinstance(cells_of(attempt.row)["prompt"], str)
    if are_text and "string indices" in str(error):
        yield "Its replies are text here and not messages, since the rows' prompts are text."
    elif not are_text and "'list'" in str(error):
        yield "Its replies are lists of messages here, since the rows' prompts are. Use reply[0]['content']."


def _values(reward: Reward, attempts: Sequence[Attempt], of_trainer: Mapping[str, Any]) -> list[float]:
    rows = [cells_of(attempt.row) for attempt in attempts]
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(itertools.chain(*rows))}
    prompts = columns.pop("prompt")
    texts = [attempt.without_controls if reward.as_written else attempt.text for attempt in attempts]
    of_replies = {
        "prompts": prompts,
        "completions": [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for text, prompt in zip(texts, prompts, strict=True)
        ],
        "completions_without_thought": [attempt.without_thought for attempt in attempts],
        "completion_ids": [attempt.ids for attempt in attempts],
    }
    unused = {"trainer_state": None, "log_extra": _ignore, "log_metric": _ignore}
    values = reward.function(**columns | unused | dict(of_trainer) | of_replies)
    values = list(asyncio.run(values) if inspect.iscoroutine(values) else values)
    if len(values) != len(attempts):
        raise ValueError(f"it returned {len(values):,} values for {len(attempts):,} replies")
    wrong = [value for value in values if value is not None and not math.isfinite(value)]
    if wrong:
        raise ValueError(f"it returned {wrong[0]}. Return None where a reward does not apply")
    return [math.nan if value is None else float(value) for value in values]


def _ignore(*_: Any, **__: Any) -> None:
    pass
