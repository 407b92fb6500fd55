"""Calls of tools: whether a reply calls the right ones, and with the right arguments."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from recipes.evaluate.tasks.findings import Answered, Findings, compare_hits
from recipes.evaluate.tasks.objects import is_same_json
from recipes.inference.parsing import set_response_template
from recipes.inference.prompting import Prompter
from recipes.run_folder.finished_run import FinishedRun


class ToolCall(NamedTuple):
    name: str
    arguments: Any


FindCalls = Callable[[str, str], list[ToolCall]]  # from a prompt and its reply


def call_finder(run: FinishedRun, prompter: Prompter) -> FindCalls:
    """Return a function that finds the tool calls in a reply as `serve` does, and sorts them.

    If the run has no chat template, or none whose calls can be parsed, the function finds none.
    """
    tokenizer = prompter.tokenizer
    is_chat = tokenizer.chat_template and not run.learnt_plain_text
    if not (is_chat and set_response_template(prompter, run.stop_token_ids)):
        return lambda prompt, reply: []

    def find_calls(prompt: str, reply: str) -> list[ToolCall]:
        calls = []
        try:
            for call in tokenizer.parse_response(reply, prefix=prompt).get("tool_calls") or []:
                function = call["function"]
                calls.append(ToolCall(str(function["name"]), function.get("arguments") or {}))
        except (ValueError, KeyError, TypeError, AttributeError):  # a reply that cannot be parsed calls nothing
            return []
        return sorted(calls, key=lambda call: json.dumps(call, sort_keys=True, default=str))

    return find_calls


def grade_tool_calls(
    answers: Sequence[Answered], find_base_calls: FindCalls, find_tuned_calls: FindCalls
) -> Findings | None:
    """Grade the replies whose references call tools, or return None if none does. Calls may come in any order."""
    base_tools = []
    tuned_tools = []
    base_arguments = []
    tuned_arguments = {}
    for position, answer in enumerate(answers):
        expected = find_tuned_calls(answer.prompt, answer.reference)
        if not expected:
            continue
        base = find_base_calls(answer.prompt, answer.base)
        tuned = find_tuned_calls(answer.prompt, answer.tuned)
        base_tools.append(_have_same_names(base, expected))
        tuned_tools.append(_have_same_names(tuned, expected))
        base_arguments.append(_are_same_calls(base, expected))
        tuned_arguments[position] = _are_same_calls(tuned, expected)

    if not base_tools:
        return None
    metrics = {
        "tool_accuracy": compare_hits("right tool", base_tools, tuned_tools),
        "argument_accuracy": compare_hits("right tool and arguments", base_arguments, list(tuned_arguments.values())),
    }
    return Findings(metrics, is_right=tuned_arguments)


def _have_same_names(calls: Sequence[ToolCall], expected: Sequence[ToolCall]) -> bool:
    return [call.name for call in calls] == [call.name for call in expected]


def _are_same_calls(calls: Sequence[ToolCall], expected: Sequence[ToolCall]) -> bool:
    """Return whether two sorted lists of calls have the same tools and the same arguments."""
    if not _have_same_names(calls, expected):
        return False
    return is_same_json([call.arguments for call in calls], [call.arguments for call in expected])
