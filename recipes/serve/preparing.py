"""Works out all that a request's reply needs before the model sees it: its prompt, its limit and its form."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

from recipes.compat.serving import get_response_template
from recipes.data.examples import BrokenRow, Chat, Document, images_in
from recipes.data.formats.prompts import text_in
from recipes.images.references import PromptIds
from recipes.inference.constraints import Constraint
from recipes.inference.models import Models, Side
from recipes.inference.parsing import set_response_template
from recipes.inference.prompting import PromptTooLong
from recipes.inference.responder import Responder, default_token_limit
from recipes.inference.schemas import EXAMPLE, json_rule, looks_like_a_schema
from recipes.run_folder.finished_run import FinishedRun
from recipes.serve.errors import LONGEST_NAME_SHOWN, bad_field, blaming
from recipes.serve.forced_calls import CallFormat, ForcedCallReader, arguments_rule, call_rule
from recipes.serve.reading import PlainReader, Reader, TemplateReader
from recipes.serve.requests import ChatRequest, NamedTool

_MIN_TOKEN_LIMIT = 1024
_THINKING_SWITCHES = ("enable_thinking", "thinking")

Function = Mapping[str, Any]  # the `function` of a tool: its name, and the schema of its arguments


@dataclass(frozen=True)
class Form:
    """What a reply is held to while it is generated, and what reads it. It serves one reply."""

    reader: Reader
    constraint: Constraint | None = None
    needs_class: bool = False  # the reply is the likeliest of the run's classes


@dataclass(frozen=True)
class PreparedRequest:
    """A request that the model can answer."""

    request: ChatRequest
    side: Side
    prompt: PromptIds
    max_new_tokens: int
    form: Form
    # If the model may choose to call tools that are `strict`: the rule for the arguments of each, by its name, and the
    # form of a second reply, in case the calls of the first do not fit.
    strict_rules: Mapping[str, str] = field(default_factory=dict)
    second_form: Form | None = None


class Preparer:
    """Prepares the requests to one run. It takes one at a time, which bounds the memory that large ones can take."""

    def __init__(self, run: FinishedRun, models: Models, responder: Responder, model_config: Any) -> None:
        self._run = run
        self._models = models
        self._responder = responder
        self._tokenizer = responder.prompter.tokenizer
        self._is_chat = bool(self._tokenizer.chat_template) and not run.learnt_plain_text
        self._can_parse_calls = False
        self._call_format = CallFormat()
        self._template_names: set[str] = set()
        if self._is_chat:
            self._template_names = _names_in_template(self._tokenizer.chat_template)
            known_template = functools.partial(get_response_template, self._tokenizer, model_config)
            self._can_parse_calls = set_response_template(responder.prompter, run.stop_token_ids, known_template)
            self._call_format = CallFormat.of(responder.prompter, run.stop_token_ids)

    def prepare(self, request: ChatRequest, side: Side) -> PreparedRequest:
        """Return the request ready for the scheduler, or raise an error that names what cannot be honoured."""
        self._check_template_variables(request)
        if max(request.logit_bias or {}, default=0) >= len(self._tokenizer):
            raise bad_field("logit_bias", f"the model's tokens have numbers below {len(self._tokenizer):,}.")

        chat = request.chat()
        functions = self._functions_to_choose_from(request, chat)
        prompt = self._prompt(chat)
        form = self._form(request, side, prompt, functions)
        max_new_tokens = self._token_limit(request, prompt, form)

        strict_functions = [function for function in functions if function.get("strict")]
        if not strict_functions or form.constraint:
            return PreparedRequest(request, side, prompt, max_new_tokens, form)
        with blaming("tools"):
            strict_rules = {function["name"]: arguments_rule(function) for function in strict_functions}
        second_form = self._form_of_call(prompt, functions)
        return PreparedRequest(request, side, prompt, max_new_tokens, form, strict_rules, second_form)

    def _check_template_variables(self, request: ChatRequest) -> None:
        """Refuse a variable that the chat template never reads. Thinking may be turned off where there is none."""
        switch = self._responder.prompter.template.thinking.off if self._is_chat else {}
        for name, value in (request.chat_template_kwargs or {}).items():
            if name in _THINKING_SWITCHES and switch:
                is_known = name in switch
            elif name in _THINKING_SWITCHES:
                is_known = value is False
            else:
                is_known = name in self._template_names
            if not is_known:
                problem = "this model's chat template has no such variable. Leave it out."
                raise bad_field(f"chat_template_kwargs.{name[:LONGEST_NAME_SHOWN]}", problem, "unknown_parameter")

    def _functions_to_choose_from(self, request: ChatRequest, chat: Chat) -> list[Function]:
        """Return the functions that the reply may call."""
        functions = [tool["function"] for tool in chat.tools or ()]
        if functions and not self._is_chat:
            raise bad_field("tools", "this run continues plain text, and calls no tools.", "unsupported_parameter")
        if not isinstance(request.tool_choice, NamedTool):
            return functions

        named = [function for function in functions if function["name"] == request.tool_choice.function.name]
        if not named:
            raise bad_field("tool_choice", "it names a function that is not among the request's tools.")
        return named

    def _prompt(self, chat: Chat) -> PromptIds:
        """Return the tokens and images of the chat's prompt, which leaves room for at least one token."""
        if images_in(chat) and not self._models.vision:
            raise BrokenRow("this run was trained on text, and is served without images.")
        prompt = Document(text_in(chat)) if self._run.learnt_plain_text else chat
        positions = self._models.max_positions
        try:
            ids = self._responder.prompter.with_images(prompt, positions - 1 if positions else None)
        except PromptTooLong as error:
            problem = f"{error} Shorten it: the prompt and the reply share {positions:,} positions."
            raise bad_field("messages", problem, "context_length_exceeded") from None
        if not ids:
            raise BrokenRow("the prompt is empty.")
        return ids

    def _token_limit(self, request: ChatRequest, prompt: PromptIds, form: Form) -> int:
        """Return the most tokens that the reply may have, within the model's positions."""
        limit = request.max_completion_tokens or request.max_tokens or default_token_limit(self._run, _MIN_TOKEN_LIMIT)
        positions = self._models.max_positions
        if not positions:
            return limit
        room = positions - len(prompt)
        if form.needs_class and room < max(map(len, self._responder.classes.values())):
            problem = f"the prompt leaves no room for a label in the model's {positions:,} positions. Shorten it."
            raise bad_field("messages", problem, "context_length_exceeded")
        return min(limit, room)

    def _form(self, request: ChatRequest, side: Side, prompt: PromptIds, functions: Sequence[Function]) -> Form:
        """Return the form of the reply: a forced call, JSON, one that may call tools, or what the run has learnt."""
        answer_rule = None
        schema = request.schema_of_reply()
        if schema is not None:
            with blaming("response_format"):
                answer_rule = json_rule(schema)
            if schema and not looks_like_a_schema(schema):
                raise bad_field(
                    "response_format", f"that is no JSON Schema. One looks like {EXAMPLE}.", "invalid_json_schema"
                )

        if request.forces_call:
            return self._form_of_call(prompt, functions)
        if functions and answer_rule:
            return self._form_of_call(prompt, functions, answer_rule)
        if functions and not self._can_parse_calls:
            problem = (
                "the calls of this model's template cannot be parsed. Leave it out, or force one with tool_choice."
            )
            raise bad_field("tools", problem, "unsupported_parameter")

        reader = self._reader(request, prompt, functions)
        if answer_rule:
            with blaming("response_format"):
                return Form(reader, self._responder.constraint(answer_rule, prompt))
        if functions or side == "base":
            return Form(reader)
        return self._learnt_form(request, prompt, reader)

    def _reader(self, request: ChatRequest, prompt: PromptIds, functions: Sequence[Function]) -> Reader:
        """Return the reader of a reply that the model writes as it has learnt, and in which it may call `functions`."""
        if not self._is_chat:
            return PlainReader()
        tools = [{"type": "function", "function": function} for function in functions]
        wants_one_call = request.parallel_tool_calls is False
        template = self._tokenizer.response_template
        return TemplateReader(template, self._text_of(prompt), tools, wants_one_call=wants_one_call)

    def _learnt_form(self, request: ChatRequest, prompt: PromptIds, reader: Reader) -> Form:
        """Return the form that the run has learnt: one of its classes, JSON of its shape, or else free text."""
        if self._responder.schema is not None and request.response_format:  # which can only ask for text by now
            return Form(reader)
        if self._responder.classes and request.sampling().takes_likeliest:
            return Form(reader, needs_class=True)
        return Form(reader, self._responder.default_constraint(prompt))

    def _form_of_call(self, prompt: PromptIds, functions: Sequence[Function], answer_rule: str | None = None) -> Form:
        """Return the form of a reply that is one call of any of the functions, or else matches `answer_rule`."""
        with blaming("tools"):
            rule = call_rule(self._responder.grammars(), self._call_format, functions)
            if answer_rule:
                rule += f" | {answer_rule}"
            constraint = self._responder.constraint(rule, prompt)
        names = [function["name"] for function in functions]
        return Form(ForcedCallReader(self._call_format, names, self._text_of(prompt)), constraint)

    def _text_of(self, prompt: PromptIds) -> str:
        return self._tokenizer.decode(list(prompt), clean_up_tokenization_spaces=False)


def _names_in_template(chat_template: str | Mapping[str, str]) -> set[str]:
    """Return the names that a chat template's code uses, or that of any of several named templates."""
    sources = [chat_template] if isinstance(chat_template, str) else chat_template.values()
    tokens = itertools.chain.from_iterable(map(jinja2.Environment().lex, sources))
    return {text for _, kind, text in tokens if kind == "name"}
