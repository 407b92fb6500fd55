"""Calls of tools: whether a reply calls the right ones, and with the right arguments."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from recipes.evaluate.tasks.findings import Answered, Findings, hits
from recipes.evaluate.tasks.objects import is_same
from recipes.inference.parsing import teach_parsing
from recipes.inference.prompting import Prompter
from recipes.run_folder.finished_run import FinishedRun

Calls = list[tuple[str, Any]]  # names and arguments
FindCalls = Callable[[str, str], Calls]  # from a prompt and its reply


def call_finder(run: FinishedRun, prompter: Prompter) -> FindCalls:
    """It reads replies as `serve` does."""
    tokenizer = prompter.tokenizer
    is_chat = tokenizer.chat_template and not run.learnt_plain_text
    if not (is_chat and teach_parsing(prompter, run.stop_token_ids)):
        return lambda prompt, reply: []

    def find(prompt: str, reply: str) -> Calls:
        try:
            calls = tokenizer.parse_response(reply, prefix=prompt).get("tool_calls") or []
            found = [(str(call["function"]["name"]), call["function"].get("arguments") or {}) for call in calls]
        except (ValueError, KeyError, TypeError, AttributeError):  # a call that cannot be read is none
            return []
        return sorted(found, key=lambda call: json.dumps(call, sort_keys=True, default=str))

    return find


def of_calls(answers: Sequence[Answered], of_base: FindCalls, of_tuned: FindCalls) -> Findings | None:
    """Over the references that make a call. Several calls may come in any order."""
    tools, arguments = {}, {}
    for at, one in enumerate(answers):
        if due := of_tuned(one.prompt, one.reference):
            base, tuned = of_base(one.prompt, one.base), of_tuned(one.prompt, one.tuned)
            tools[at] = _names(base) == _names(due), _names(tuned) == _names(due)
            arguments[at] = _are_same(base, due), _are_same(tuned, due)
    if not tools:
        return None
    metrics = {
        "tool_accuracy": hits("right tool", list(tools.values())),
        "argument_accuracy": hits("right tool and arguments", list(arguments.values())),
    }
    return Findings(metrics, {at: tuned for at, (_, tuned) in arguments.items()})


def _names(calls: Calls) -> list[str]:
    return [name for name, _ in calls]


def _are_same(calls: Calls, due: Calls) -> bool:
    return is_same(list(map(list, calls)), list(map(list, due)))
