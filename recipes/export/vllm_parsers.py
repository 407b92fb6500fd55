"""Chooses vLLM's parsers for tool calls and thoughts, by what a chat template writes. Checked against vLLM 0.30."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from recipes.core.run import PAIR_COLUMNS
from recipes.data.examples import BrokenRow, Chat
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.data.row_kinds.completions import learnt_ids
from recipes.data.tokenize.template import QUESTION
from recipes.inference.prompting import Prompter
from recipes.run_folder.finished_run import FinishedRun, reading_saved_files
from recipes.run_folder.held_out import HELD_OUT, read_held_out

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Looks up", "parameters": _PARAMETERS}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"city": "Oslo"}}}
_CALLING_CHAT = Chat([QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], tools=[_TOOL])
_THINKING_CHAT = Chat([QUESTION, {"role": "assistant", "content": "Yes.", "reasoning_content": "ProbeThought"}])
_THINK_TAGS = ("<think>", "</think>")
_PARSER_BY_SWITCH = {"enable_thinking": "qwen3", "thinking": "deepseek_v3"}  # for <think> tags
_REPLIES_LOOKED_AT = 100


@dataclass(frozen=True)
class _Parser:
    """One of vLLM's parsers, and the text that it reads."""

    name: str
    marker: str  # a part of what a template writes for the probe's call or thought, without any white space
    tokens: tuple[str, ...] = ()  # the parser works only if the vocabulary has each of these as one token


_CALL_PARSERS = (
    _Parser("hermes", '<tool_call>{"name":"probe","arguments":{"city":"Oslo"}}</tool_call>'),
    _Parser("qwen3_coder", "<tool_call><function=probe><parameter=city>Oslo</parameter>"),
    _Parser("glm47", "<tool_call>probe<arg_key>city</arg_key><arg_value>Oslo</arg_value>"),
    _Parser("llama3_json", '{"name":"probe","parameters":{"city":"Oslo"}}', ("<|python_tag|>",)),
    _Parser("mistral", '[TOOL_CALLS]probe[ARGS]{"city":"Oslo"}', ("[TOOL_CALLS]", "[ARGS]")),
    _Parser("mistral", '[TOOL_CALLS][{"name":"probe","arguments":{"city":"Oslo"}', ("[TOOL_CALLS]",)),
    _Parser("gemma4", "<|tool_call>call:probe{city:"),
    _Parser("lfm2", "<|tool_call_start|>[probe(city=", ("<|tool_call_start|>", "<|tool_call_end|>")),
    _Parser("olmo3", "<function_calls>probe(city="),
    _Parser("openai", "to=functions.probe<|channel|>", ("<|call|>",)),
    _Parser("deepseek_v41", '<｜DSML｜calls><｜DSML｜invokename="probe">'),  # noqa: RUF001
    _Parser("muse_glimmer", '<atem:function_calls><atem:invokename="probe">'),
    _Parser("inkling", '<|content_invoke_tool_json|>{"name":"probe"'),
)
# Each of these finds a thought only where a reply has one, so it is safe for a model that does not think.
_CHANNEL_PARSERS = (
    _Parser("mistral", "[THINK]ProbeThought", ("[THINK]", "[/THINK]", "[TOOL_CALLS]")),
    _Parser("openai_gptoss", "<|channel|>analysis<|message|>ProbeThought", ("<|call|>",)),
    _Parser("muse_glimmer", "to=self<|message|>ProbeThought"),
    _Parser("inkling", "<|content_thinking|>ProbeThought"),
)


@dataclass(frozen=True)
class VllmParsers:
    """How vLLM should read an export's replies. The export's JSON has these fields under `vllm`."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    # vLLM's parsers do not read the template, so they must be told the default of its thinking switch.
    thinking_switch: dict[str, Any] = field(default_factory=dict)
    unparsed: tuple[str, ...] = ()  # which of "tool calls" and "thoughts" the model writes, and no parser reads


def parsers_of(run: FinishedRun, prompter: Prompter) -> VllmParsers:
    """Return the parsers for a run's export. A run that learnt plain text is not asked in chats, and needs none."""
    if run.learnt_plain_text or not prompter.tokenizer.chat_template:
        return VllmParsers()

    rows = []
    if run.holds_rows_out:
        with reading_saved_files(run.folder / HELD_OUT):
            rows = read_held_out(run.folder)[:_REPLIES_LOOKED_AT]
    replies = []
    for row in rows:
        kind = PAIRS if PAIR_COLUMNS[0] in row else COMPLETIONS
        replies.append(prompter.tokenizer.decode(learnt_ids(kind.sequences(row)[0])))
    return choose_parsers(prompter, replies)


def choose_parsers(prompter: Prompter, learnt_replies: Iterable[str]) -> VllmParsers:
    """Return the parsers that fit the prompter's chat template. `learnt_replies` are some of the run's, as text."""
    template = prompter.template
    vocabulary = prompter.tokenizer.get_vocab()
    unparsed = []

    call_parser = None
    if "tools" not in template.lacks:
        call_parser = _first_that_fits(_CALL_PARSERS, _rendered(prompter, _CALLING_CHAT), vocabulary)
        if call_parser is None:
            unparsed.append("tool calls")

    defaults = {**template.default_thinking_options(), **prompter.rules.switches}
    switch = {name: defaults[name] for name in template.thinking.on if name in _PARSER_BY_SWITCH}
    thought_parser = _channel_parser(prompter, vocabulary)
    if thought_parser is None and _may_write_think_tags(prompter, switch, learnt_replies):
        thought_parser = _think_tag_parser(switch, vocabulary)
        if thought_parser is None:
            unparsed.append("thoughts")
    return VllmParsers(call_parser, thought_parser, switch, tuple(unparsed))


def _channel_parser(prompter: Prompter, vocabulary: Collection[str]) -> str | None:
    """Return the parser for a template that marks thoughts otherwise than by <think> tags, or None."""
    if prompter.template.thinking.has_own_channel:  # some of Gemma 4's templates strip the probe's thought
        return "gemma4"
    return _first_that_fits(_CHANNEL_PARSERS, _rendered(prompter, _THINKING_CHAT), vocabulary)


def _may_write_think_tags(prompter: Prompter, switch: Collection[str], learnt_replies: Iterable[str]) -> bool:
    """Return whether the template has a switch for <think> tags, its prompt opens one, or all the replies have them.

    Any other model must get no parser for them, since that would take a reply without </think> for one long thought.
    """
    opener, closer = _THINK_TAGS
    if switch and prompter.template.thinking.channel:
        return True
    if prompter.text(Chat([QUESTION])).rstrip().endswith(opener):
        return True
    have_thoughts = [closer in reply for reply in learnt_replies]
    return bool(have_thoughts) and all(have_thoughts)


def _think_tag_parser(switch: Collection[str], vocabulary: Collection[str]) -> str | None:
    """Return the parser of <think> tags that follows this thinking switch, or None if none fits."""
    if not all(tag in vocabulary for tag in _THINK_TAGS):
        olmos_pieces = ("</", "Ġ</", "think", ">")  # Olmo's parser looks for the closing tag as these tokens
        if not switch and all(piece in vocabulary for piece in olmos_pieces):
            return "olmo3"
        return None
    if switch:
        (name,) = switch
        return _PARSER_BY_SWITCH[name]
    return "deepseek_r1"


def _first_that_fits(parsers: Iterable[_Parser], text: str, vocabulary: Collection[str]) -> str | None:
    """Return the name of the first parser whose marker is in the text, and whose tokens are in the vocabulary."""
    for parser in parsers:
        if parser.marker in text and all(token in vocabulary for token in parser.tokens):
            return parser.name
    return None


def _rendered(prompter: Prompter, chat: Chat) -> str:
    """Return a chat as the template writes it, without any white space, or an empty string if it is refused."""
    try:
        return re.sub(r"\s", "", prompter.text(chat, awaits_reply=False))
    except BrokenRow:
        return ""
