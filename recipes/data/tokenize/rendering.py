"""Renders chats through the template, and finds the replies in the text.

A reply is whatever the template adds after the prompt that it would give the model at inference, up to the token
that ends the turn. That holds for any template, so none needs markers.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, Chat, Marked, Message, Remark, Remarks, Tools
from recipes.data.tokenize.long_chats import WindowedChat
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
        self._faults: dict[object, list[Remark]] = {}  # by a chat's outline

    def chat(self, chat: Chat, replies: Sequence[int], remarks: Remarks, *, characters: int) -> list[Marked]:
        """One text for the replies at these positions, or several if the template rewrites earlier turns.

        Past so many characters only the last reply is rendered, which tells how long the chat is.
        """
        messages, thinks = chat.messages, _turns_have_thoughts(chat.messages)

        def rendered(prompt: list[Message], index: int) -> Marked:
            return self._checked(prompt, [messages[index]], chat.tools, chat.options, remarks, thinks=thinks[index])

        def from_whole(index: int) -> Marked:
            return rendered(messages[:index], index)

        if not replies[1:]:
            return [from_whole(replies[0])]
        windowed = WindowedChat(messages, replies[0], rendered, thinks)
        texts = _merged([], map(windowed.reply, replies[:-1]), characters)
        if not windowed.agrees_with_whole():
            texts = _merged([], map(from_whole, replies[:-1]), characters)
        return _merged(texts, [from_whole(replies[-1])], characters)

    def reply(
        self, prompt: list[Message], reply: list[Message], tools: Tools, options: dict[str, Any], remarks: Remarks
    ) -> Marked:
        """The text ends with the reply's end token."""
        return self._checked(prompt, reply, tools, options, remarks, thinks=_turns_have_thoughts(prompt + reply)[-1])

    def _checked(
        self,
        prompt: list[Message],
        reply: list[Message],
        tools: Tools,
        options: dict[str, Any],
        remarks: Remarks,
        *,
        thinks: bool,
    ) -> Marked:
        """Render a reply, and remark on whatever of it or of its prompt the template loses."""
        rendered = self._rendered(prompt, reply, tools, options, remarks, thinks=thinks)
        outlines = tuple(map(Outline.of, prompt + reply))
        key = (outlines, len(prompt), bool(tools), repr(options), thinks)
        if key not in self._faults:
            marked = MarkedChat(outlines, len(prompt))
            of_markers = self._rendered(marked.prompt, marked.reply, tools and [TOOL], options, [], thinks=thinks)
            if len(self._faults) == _MOST_OUTLINES:
                self._faults.clear()
            self._faults[key] = marked.faults(of_markers)
        remarks += dict.fromkeys([*self._faults[key], *changed_words(prompt, reply[0], rendered)])
        return rendered

    def _rendered(
        self,
        prompt: list[Message],
        reply: list[Message],
        tools: Tools,
        options: dict[str, Any],
        remarks: Remarks,
        *,
        thinks: bool,
    ) -> Marked:
        template, thinking = self._template, self._template.thinking
        if not template.takes_inline_thoughts:
            prompt, reply = ([with_thought_apart(message) for message in part] for part in (prompt, reply))
        thought = thought_and_text(reply[0])[0]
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
        end = reply.rfind(self.stop_token)
        if end >= 0:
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


def _merged(texts: list[Marked], more: Iterable[Marked], characters: int) -> list[Marked]:
    """Add texts until one has over so many characters. One that goes on from the text before it replaces that."""
    for new in more:
        if texts and new.text.startswith(texts[-1].text):
            new = Marked(new.text, texts.pop().spans + new.spans)
        texts.append(new)
        if len(new.text) > characters:
            break
    return texts


def _turns_have_thoughts(messages: list[Message]) -> list[bool]:
    """For each message, whether a reply has had a thought since the last question.

    The switch is set once for a question, and holds through all the calls that answer it.
    """
    so_far, each = False, []
    for message in messages:
        if message["role"] == "user":
            so_far = False
        elif message["role"] == "assistant" and not so_far:
            so_far = bool(thought_and_text(message)[0])
        each.append(so_far)
    return each
