"""Token ids for a prompt, built as the run's training rows were."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from recipes.data.examples import Chat, Document, images_in
from recipes.data.prompt_rules import PromptRules
from recipes.data.tokenize.encoder import Encoder
from recipes.data.tokenize.rendering import Renderer
from recipes.data.tokenize.template import QUESTION, ChatTemplate
from recipes.data.tokenize.thinking import with_thought_apart
from recipes.data.tokenize.tokenizer import Vocabulary
from recipes.images.references import PromptIds
from recipes.images.vision import Vision

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Prompter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, rules: PromptRules, vision: Vision | None = None) -> None:
        self.tokenizer, self.rules = tokenizer, rules
        self._encoder, self._vision = Encoder(tokenizer), vision
        self._template = ChatTemplate(tokenizer, vision) if tokenizer.chat_template else None
        self._bos = [id_ for id_ in tokenizer.encode("a")[:1] if id_ == tokenizer.bos_token_id]

    def ids(self, prompt: Chat | Document) -> list[int]:
        if isinstance(prompt, Chat) and self._template:
            return self._encoder.ids(self.text(prompt))
        ids = self._encoder.ids(prompt.text if isinstance(prompt, Document) else prompt.messages[-1]["content"])
        return self._bos * (ids[:1] != self._bos) + ids

    def with_images(self, prompt: Chat | Document) -> PromptIds:
        """For a prompt that may have some."""
        if not (self._vision and isinstance(prompt, Chat)):
            return PromptIds(self.ids(prompt))
        ids = self._encoder.ids(self._vision.expanded(self.text(prompt), images := images_in(prompt)))
        return PromptIds(ids, self._vision.among(ids, images))

    def text(self, chat: Chat, *, awaits_reply: bool = True) -> str:
        chat = self.rules.applied(chat)
        messages = chat.messages
        if not self.template.takes_inline_thoughts:
            messages = list(map(with_thought_apart, messages))
        text = self.template.render(messages, chat.tools, add_generation_prompt=awaits_reply, **chat.options)
        return text + chat.opening

    def reply_ids(self, texts: Sequence[str], stops: Sequence[int]) -> list[list[int]]:
        """What the model would write to give each of these replies, up to its end token."""
        vocabulary = Vocabulary(self.tokenizer, self.template, {}, ())
        renderer, replies = Renderer(vocabulary, stops, as_trl=False), []
        for text in texts:
            marked = renderer.reply([QUESTION], [{"role": "assistant", "content": text}], None, {}, [])
            ids, ((start, end),) = self._encoder.with_spans(marked.text, marked.spans)
            replies.append(ids[start:end])
        return replies

    @property
    def template(self) -> ChatTemplate:
        assert self._template
        return self._template
