"""Renders chats through the template, and finds the replies in the text.

A reply is whatever the template adds after the prompt that it would give the model at inference, up to the token
that ends the turn. That holds for any template, so none needs markers.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, Chat, Marked, Message, Remark, Remarks, Tools
from recipes.data.tokenize.pieces import MarkedChat, Outline, changed_words
from recipes.data.tokenize.template import CALLING, QUESTION, REPLY, RESULT, TOOL, ChatTemplate
from recipes.data.tokenize.thinking import thought_and_text, with_thought_apart
from recipes.data.tokenize.tokenizer import Vocabulary

_MARK = "ProbeEndOfPrompt"
_MOST_OUTLINES = 4096
_SWITCHED_OFF = Remark("a reply has reasoning, but its row's chat_template_kwargs switch thinking off", is_warning=True)


class Renderer:
    def __init__(self, vocabulary: Vocabulary, model_stops: Collection[int], *, as_trl: bool) -> None:
        """TRL switches no thinking, and learns what follows a reply's end token too, such as a line break."""
        tokenizer, self._template, self._as_trl = vocabulary.tokenizer, vocabulary.template, as_trl
        controls = {token: id_ for token, id_ in tokenizer.get_added_vocab().items() if token.strip()}
        self._stops = tuple(token for token, id_ in controls.items() if id_ in (*model_stops, tokenizer.eos_token_id))
        self.stop_token: str = _end_of_turn(self._template, controls, self._stops) or tokenizer.eos_token
        self._after_call = _stop_before_result(self._template, self._stops) or self.stop_token
        self._faults: dict[str, list[Remark]] = {}  # by a chat's outline

    def chat(self, chat: Chat, replies: Sequence[int], remarks: Remarks, *, characters: int) -> list[Marked]:
        """One text for the replies at these positions, or several if the template rewrites earlier turns.

        Past so many characters only the last reply is rendered, which tells how long the chat is.
        """
        texts: list[Marked] = []
        for index in replies:
            if texts and len(texts[-1].text) > characters and index != replies[-1]:
                continue
            new = self.reply(chat.messages[:index], chat.messages[index : index + 1], chat.tools, chat.options, remarks)
            if texts and new.text.startswith(texts[-1].text):
                new = Marked(new.text, texts.pop().spans + new.spans)
            texts.append(new)
        return texts

    def reply(
        self, prompt: list[Message], reply: list[Message], tools: Tools, options: dict[str, Any], remarks: Remarks
    ) -> Marked:
        """The text ends with the reply's end token."""
        rendered = self._rendered(prompt, reply, tools, options, remarks)
        outlines = [Outline.of(message) for message in prompt + reply]
        if (key := repr((outlines, len(prompt), bool(tools), options))) not in self._faults:
            marked = MarkedChat(outlines, len(prompt))
            faults = marked.faults(self._rendered(marked.prompt, marked.reply, tools and [TOOL], options, []))
            if len(self._faults) == _MOST_OUTLINES:
                self._faults.clear()
            self._faults[key] = faults
        remarks += dict.fromkeys([*self._faults[key], *changed_words(prompt, reply[0], rendered)])
        return rendered

    def _rendered(
        self, prompt: list[Message], reply: list[Message], tools: Tools, options: dict[str, Any], remarks: Remarks
    ) -> Marked:
        template, thinking = self._template, self._template.thinking
        if not template.takes_inline_thoughts:
            prompt, reply = ([with_thought_apart(message) for message in part] for part in (prompt, reply))
        thought, thinks = thought_and_text(reply[0])[0], _turn_has_thought(prompt + reply)
        mode = options if self._as_trl else {**(thinking.on if thinks else thinking.off), **options}
        opening = template.render(prompt, tools, add_generation_prompt=True, **mode)
        if mode != options and opening != template.render(prompt, tools, add_generation_prompt=True, **options):
            remarks.append(thinking.remark(thinks))
        remarks += [_SWITCHED_OFF] * bool(thought and thinking.off and thinking.off.items() <= mode.items())
        whole = template.render(prompt + reply, tools, **mode)
        text = whole[len(opening) :] if whole.startswith(opening) else self._after_prompt(prompt, reply, tools, mode)
        text = thinking.restored(opening, thought, text)
        text = opening + self._ended(text, self._after_call if "tool_calls" in reply[-1] else self.stop_token)
        return Marked(text, ((len(opening), len(text)),))

    def _after_prompt(self, prompt: list[Message], reply: list[Message], tools: Tools, options: dict[str, Any]) -> str:
        """The reply's text, where the template writes a prompt one way while it waits and another once answered."""
        marked = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + _MARK}]
        waiting = self._template.render(marked, tools, add_generation_prompt=True, **options).rpartition(_MARK)[2]
        _, found, answered = self._template.render(marked + reply, tools, **options).rpartition(_MARK)
        if not found:
            raise BrokenRow("the chat template leaves out the message before a reply.")
        header = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([waiting, answered]))  # noqa: RUF071
        return answered[len(header) :]

    def _ended(self, reply: str, stop: str) -> str:
        if (end := reply.rfind(self.stop_token)) >= 0:
            return reply if self._as_trl else reply[: end + len(self.stop_token)]
        reply = reply.rstrip()
        return reply if reply.endswith(self._stops) else reply + stop  # a call may have a stop of its own


def _end_of_turn(template: ChatTemplate, controls: Collection[str], stops: Collection[str]) -> str | None:
    """The control token that the template writes after a reply. Some write none, but stop on the next header."""
    _, found, last = template.render([QUESTION, REPLY]).rpartition(REPLY["content"])
    if not found:
        raise UserError("the chat template leaves out the replies. Name another with model.chat_template=.")
    try:
        between = template.render([QUESTION, REPLY, QUESTION]).rpartition(REPLY["content"])[2]
    except BrokenRow:
        between = last
    at_end, inside = (_in_order(controls, text.partition(QUESTION["content"])[0]) for text in (last, between))
    written = [token for token in at_end if token in inside] or at_end
    return next((token for token in written or inside[:1] if token in stops), written[0] if written else None)


def _stop_before_result(template: ChatTemplate, stops: Collection[str]) -> str | None:
    """A model that stops on the next header stops on another after a call."""
    try:
        calling, answered = (template.render([QUESTION, CALLING, *result], [TOOL]) for result in ([], [RESULT]))
    except BrokenRow:
        return None
    return next((stop for stop in stops if answered.removeprefix(calling.rstrip()).lstrip().startswith(stop)), None)


def _in_order(tokens: Collection[str], text: str) -> list[str]:
    return sorted((token for token in tokens if token in text), key=lambda token: (text.index(token), -len(token)))


def _turn_has_thought(messages: list[Message]) -> bool:
    """The switch is set once for a question, and holds through all the calls that answer it."""
    turn = itertools.takewhile(lambda message: message["role"] != "user", reversed(messages))
    return any(message["role"] == "assistant" and thought_and_text(message)[0] for message in turn)
