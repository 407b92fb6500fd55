"""Render chats through the template, and find the replies in the text.

A reply is whatever the template adds after the prompt that it would give the model at inference, up to the token
that ends the turn. That holds for any template, so none needs markers.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, Chat, MarkedText, Message, Remark, Remarks, Tools
from recipes.data.tokenize.long_chats import WindowedChat
from recipes.data.tokenize.pieces import Outline, ProbeChat, changed_words
from recipes.data.tokenize.template import CALLING, QUESTION, REPLY, RESULT, TOOL, ChatTemplate
from recipes.data.tokenize.thinking import thought_and_text, with_thought_apart
from recipes.data.tokenize.tokenizer import Vocabulary

_END_OF_PROMPT = "ProbeEndOfPrompt"
_MAX_CACHED_OUTLINES = 4096
_SWITCHED_OFF = Remark("a reply has reasoning, but its row's chat_template_kwargs switch thinking off", is_warning=True)


class Renderer:
    """Turns chats into the text that the model sees, with the span of each reply that is to be learnt."""

    def __init__(self, vocabulary: Vocabulary, model_stops: Collection[int], *, as_trl: bool) -> None:
        """`model_stops` are the ids of the tokens on which the model stops generating.

        With `as_trl`, follow TRL: never set the thinking switch, and also learn what follows a reply's end token, such
        as a line break.
        """
        tokenizer = vocabulary.tokenizer
        self._template = vocabulary.template
        self._as_trl = as_trl

        controls = {token: id_ for token, id_ in tokenizer.get_added_vocab().items() if token.strip()}
        stop_ids = (*model_stops, tokenizer.eos_token_id)
        self._stops = tuple(token for token, id_ in controls.items() if id_ in stop_ids)
        self.stop_token: str = _end_of_turn_token(self._template, controls, self._stops) or tokenizer.eos_token
        self._stop_after_call = _stop_before_result(self._template, self._stops) or self.stop_token
        self._faults_by_outline: dict[object, list[Remark]] = {}

    def chat(self, chat: Chat, replies: Sequence[int], remarks: Remarks, *, characters: int) -> list[MarkedText]:
        """Return one text with a span for each reply at the indices `replies`, or several if turns get rewritten.

        Some templates rewrite earlier turns, so that one text cannot show each reply after its true prompt. Once a text
        is longer than `characters`, only the last reply is still rendered, which tells how long the chat is.
        """
        messages = chat.messages
        thinks = _thinking_switch_by_message(messages)

        def render_after(prompt: list[Message], index: int) -> MarkedText:
            reply = [messages[index]]
            return self._render_and_check(prompt, reply, chat.tools, chat.options, remarks, thinks=thinks[index])

        def render_whole(index: int) -> MarkedText:
            return render_after(messages[:index], index)

        *earlier_replies, last_reply = replies
        if not earlier_replies:
            return [render_whole(last_reply)]

        windowed = WindowedChat(messages, earlier_replies[0], render_after, thinks)
        texts = _merge_texts([], map(windowed.render_reply, earlier_replies), characters)
        if not windowed.agrees_with_whole():
            texts = _merge_texts([], map(render_whole, earlier_replies), characters)
        return _merge_texts(texts, [render_whole(last_reply)], characters)

    def reply(
        self, prompt: list[Message], reply: list[Message], tools: Tools, options: dict[str, Any], remarks: Remarks
    ) -> MarkedText:
        """Return the text of a prompt and its reply, up to the reply's end token, with one span over the reply."""
        thinks = _thinking_switch_by_message(prompt + reply)[-1]
        return self._render_and_check(prompt, reply, tools, options, remarks, thinks=thinks)

    def _render_and_check(
        self,
        prompt: list[Message],
        reply: list[Message],
        tools: Tools,
        options: dict[str, Any],
        remarks: Remarks,
        *,
        thinks: bool,
    ) -> MarkedText:
        """Render a prompt and its reply, and add a remark for each piece of them that the template loses or garbles.

        The pieces are checked on a probe chat with the same outline, and that result is cached by the outline.
        """
        rendered = self._render(prompt, reply, tools, options, remarks, thinks=thinks)

        outlines = tuple(map(Outline.of, prompt + reply))
        key = (outlines, len(prompt), bool(tools), repr(options), thinks)
        if key not in self._faults_by_outline:
            probe = ProbeChat(outlines, len(prompt))
            probe_tools = [TOOL] if tools else tools
            rendered_probe = self._render(probe.prompt, probe.reply, probe_tools, options, [], thinks=thinks)
            if len(self._faults_by_outline) == _MAX_CACHED_OUTLINES:
                self._faults_by_outline.clear()
            self._faults_by_outline[key] = probe.faults(rendered_probe)

        faults = [*self._faults_by_outline[key], *changed_words(prompt, reply[0], rendered)]
        remarks.extend(dict.fromkeys(faults))  # each of them once
        return rendered

    def _render(
        self,
        prompt: list[Message],
        reply: list[Message],
        tools: Tools,
        row_options: dict[str, Any],
        remarks: Remarks,
        *,
        thinks: bool,
    ) -> MarkedText:
        """Return the prompt's text as inference would give it, followed by the reply's text, which is the one span.

        `thinks` says how to set the template's thinking switch, unless the row's own options set it.
        """
        template = self._template
        thinking = template.thinking
        if not template.takes_inline_thoughts:
            prompt = [with_thought_apart(message) for message in prompt]
            reply = [with_thought_apart(message) for message in reply]
        thought, _ = thought_and_text(reply[0])

        if self._as_trl:
            options = row_options
        elif thinks:
            options = {**thinking.on, **row_options}
        else:
            options = {**thinking.off, **row_options}

        prompt_text = template.render(prompt, tools, add_generation_prompt=True, **options)
        if options != row_options:
            without_switch = template.render(prompt, tools, add_generation_prompt=True, **row_options)
            if prompt_text != without_switch:
                remarks.append(thinking.remark(thinks))
        if thought and thinking.off and thinking.off.items() <= options.items():
            remarks.append(_SWITCHED_OFF)

        whole_text = template.render(prompt + reply, tools, **options)
        if whole_text.startswith(prompt_text):
            reply_text = whole_text[len(prompt_text) :]
        else:
            reply_text = self._reply_after_rewritten_prompt(prompt, reply, tools, options)
        reply_text = thinking.restore_thought(prompt_text, thought, reply_text)

        text = prompt_text + self._end_with_stop(reply_text, ends_on_call="tool_calls" in reply[-1])
        return MarkedText(text, ((len(prompt_text), len(text)),))

    def _reply_after_rewritten_prompt(
        self, prompt: list[Message], reply: list[Message], tools: Tools, options: dict[str, Any]
    ) -> str:
        """Return the reply's text where the template writes a prompt one way while it waits, and another once answered.

        A marker is added to the prompt's last message. After the marker, both renderings share the assistant's header,
        and the reply is what follows that header.
        """
        marked = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + _END_OF_PROMPT}]
        waiting = self._template.render(marked, tools, add_generation_prompt=True, **options)
        answered = self._template.render(marked + reply, tools, **options)
        if _END_OF_PROMPT not in answered:
            raise BrokenRow("the chat template leaves out the message before a reply.")

        waiting = _text_after(waiting, _END_OF_PROMPT)
        answered = _text_after(answered, _END_OF_PROMPT)
        shared = os.path.commonprefix([waiting, answered])  # noqa: RUF071
        header = re.sub(r"<[^<>]*\Z", "", shared)  # two different tags may begin alike
        return answered[len(header) :]

    def _end_with_stop(self, reply_text: str, *, ends_on_call: bool) -> str:
        """Return a reply's text cut after its last end-of-turn token, or with a stop token added if it has none.

        TRL keeps what follows the end-of-turn token, so nothing is cut when following TRL.
        """
        stop_position = reply_text.rfind(self.stop_token)
        if stop_position >= 0:
            if self._as_trl:
                return reply_text
            return reply_text[: stop_position + len(self.stop_token)]

        reply_text = reply_text.rstrip()
        if reply_text.endswith(self._stops):  # a call may have a stop token of its own
            return reply_text
        if ends_on_call:
            return reply_text + self._stop_after_call
        return reply_text + self.stop_token


def _end_of_turn_token(template: ChatTemplate, controls: Collection[str], stops: Collection[str]) -> str | None:
    """Return the control token that the template writes after a reply, preferring one that the model stops on.

    Some templates write none, and their models stop on the next turn's header. That header is returned then, if it is
    among `stops`, and otherwise None.
    """
    ending_on_reply = template.render([QUESTION, REPLY])
    if REPLY["content"] not in ending_on_reply:
        raise UserError("the chat template leaves out the replies. Name another with model.chat_template=.")
    try:
        continuing = template.render([QUESTION, REPLY, QUESTION])
    except BrokenRow:
        continuing = ending_on_reply

    after_last_reply = _controls_after_reply(ending_on_reply, controls)
    after_earlier_reply = _controls_after_reply(continuing, controls)
    if not after_last_reply:
        if after_earlier_reply and after_earlier_reply[0] in stops:
            return after_earlier_reply[0]
        return None

    candidates = [token for token in after_last_reply if token in after_earlier_reply] or after_last_reply
    for token in candidates:
        if token in stops:
            return token
    return candidates[0]


def _controls_after_reply(rendered: str, controls: Collection[str]) -> list[str]:
    """Return the control tokens between a probe's reply and any next question, in the order in which they are written.

    Of two tokens that begin at the same place, the longer comes first.
    """
    text, _, _ = _text_after(rendered, REPLY["content"]).partition(QUESTION["content"])
    written = [token for token in controls if token in text]
    return sorted(written, key=lambda token: (text.index(token), -len(token)))


def _stop_before_result(template: ChatTemplate, stops: Collection[str]) -> str | None:
    """Return the stop token with which the template opens a tool's result, or None if it opens with no stop token.

    A model that stops on the next turn's header stops on a different header after a call than after a reply.
    """
    try:
        up_to_call = template.render([QUESTION, CALLING], [TOOL])
        with_result = template.render([QUESTION, CALLING, RESULT], [TOOL])
    except BrokenRow:
        return None

    after_call = with_result.removeprefix(up_to_call.rstrip()).lstrip()
    for stop in stops:
        if after_call.startswith(stop):
            return stop
    return None


def _text_after(text: str, marker: str) -> str:
    """Return what follows the last `marker` in a text, or the whole text if it has none."""
    return text.rpartition(marker)[2]


def _merge_texts(texts: list[MarkedText], new_texts: Iterable[MarkedText], max_characters: int) -> list[MarkedText]:
    """Add `new_texts` to `texts` and return that list, stopping after the first text longer than `max_characters`.

    A text that begins with the whole of the text before it replaces that text, and takes over its spans.
    """
    for new in new_texts:
        if texts and new.text.startswith(texts[-1].text):
            new = MarkedText(new.text, texts.pop().spans + new.spans)
        texts.append(new)
        if len(new.text) > max_characters:
            break
    return texts


def _thinking_switch_by_message(messages: list[Message]) -> list[bool]:
    """Return, for each message, whether a reply has had a thought since the user's last question.

    The thinking switch is set once for a question, and holds through all the calls that answer it.
    """
    switches = []
    has_thought = False
    for message in messages:
        if message["role"] == "user":
            has_thought = False
        elif message["role"] == "assistant" and not has_thought:
            thought, _ = thought_and_text(message)
            has_thought = bool(thought)
        switches.append(has_thought)
    return switches
