"""Gives replies their rewards, by calling each function as TRL would."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.answers.thoughts import PROMPT_TAIL_TOKENS, split_thought
from recipes.core.errors import USER_CODE_FAILURES, RunError, described
from recipes.core.rows import Row
from recipes.data.row_kinds.prompts import cells_of, last_prompt
from recipes.methods.rewards.functions import Reward

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Attempt(NamedTuple):
    """One reply to a row's prompt, in each form that a reward may ask for."""

    row: Row
    origin: str  # of the row, such as "rows.csv, line 3"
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
    without_thought = split_thought(text, decode(last_prompt(row)[-PROMPT_TAIL_TOKENS:])).answer
    return Attempt(row, origin, text, without_thought, decode(before_stop, skip_special_tokens=True), ids)


def reward_values(reward: Reward, attempts: Sequence[Attempt], trainer_state: Any = None) -> list[float]:
    """Return the reward of each attempt, with NaN where the function says by None that it does not apply.

    The function gets all attempts at once. If it fails, it gets them row by row, so that `RunError` can name the row.
    """
    if not attempts:
        return []
    try:
        return _call(reward, attempts, trainer_state)
    except USER_CODE_FAILURES as error:
        where = f"one of the rows from {attempts[0].origin} on"
        cause = error

    for origin, of_row in itertools.groupby(attempts, lambda attempt: attempt.origin):
        try:
            _call(reward, list(of_row), trainer_state)
        except USER_CODE_FAILURES as error:
            where = origin
            cause = error
            break
    lines = [f"the reward {reward.name} failed on {where}, with {described(cause)}", *_hints(cause, attempts[0])]
    raise RunError("\n".join(lines)) from cause


def _call(reward: Reward, attempts: Sequence[Attempt], trainer_state: Any) -> list[float]:
    """Call a reward's function once, and return its values. Raise `ValueError` unless each is finite or None."""
    returned = reward.function(**_arguments(reward, attempts, trainer_state))
    if inspect.iscoroutine(returned):
        returned = asyncio.run(returned)
    returned = list(returned)
    if len(returned) != len(attempts):
        raise ValueError(f"it returned {len(returned):,} values for {len(attempts):,} replies")

    values = []
    for value in returned:
        if value is None:
            values.append(math.nan)
        elif math.isfinite(value):
            values.append(float(value))
        else:
            raise ValueError(f"it returned {value}. Return None where a reward does not apply")
    return values


def _arguments(reward: Reward, attempts: Sequence[Attempt], trainer_state: Any) -> dict[str, Any]:
    """Return the keywords that TRL gives a reward: the replies, and each column of their rows as a list."""
    rows = [cells_of(attempt.row) for attempt in attempts]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    prompts = columns.pop("prompt")

    completions: list[Any] = []
    for attempt, prompt in zip(attempts, prompts, strict=True):
        text = attempt.without_controls if reward.as_written else attempt.text
        if isinstance(prompt, str):
            completions.append(text)
        else:
            completions.append([{"role": "assistant", "content": text}])
    return {
        **columns,
        "trainer_state": trainer_state,
        "log_extra": _ignore,
        "log_metric": _ignore,
        "prompts": prompts,
        "completions": completions,
        "completions_without_thought": [attempt.without_thought for attempt in attempts],
        "completion_ids": [attempt.ids for attempt in attempts],
    }


def _hints(error: BaseException, attempt: Attempt) -> Iterator[str]:
    """Tell a function that took text for messages, or messages for text, which form its replies have."""
    are_text = isinstance(cells_of(attempt.row)["prompt"], str)
    if are_text and "string indices" in str(error):
        yield "Its replies are text here and not messages, since the rows' prompts are text."
    elif not are_text and "'list'" in str(error):
        yield "Its replies are lists of messages here, since the rows' prompts are. Use reply[0]['content']."


def _ignore(*_: Any, **__: Any) -> None:
    """Stand in for TRL's logging functions, which a reward may call."""
