"""Token ids for a prompt, built as the run's training rows were."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from recipes.data.examples import BrokenRow, Chat, Document, images_in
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

_CHARACTERS_PER_PIECE = 20_000
_TOKENS_PER_CUT = 32  # more than a cut through a word or a control token adds


class PromptTooLong(BrokenRow):
    """A prompt has more tokens than the model has room for."""

    def __init__(self, size: str, max_tokens: int) -> None:
        super().__init__(f"the prompt is too long: it has {size}, and the model has room for {max_tokens:,}.")


class Prompter:
    """Renders and tokenizes prompts with a run's chat template and its `PromptRules`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, rules: PromptRules, vision: Vision | None = None) -> None:
        self.tokenizer = tokenizer
        self.rules = rules
        self._encoder = Encoder(tokenizer)
        self._vision = vision
        self._template = ChatTemplate(tokenizer, vision) if tokenizer.chat_template else None
        self._bos: list[int] = []  # the BOS token, if the tokenizer puts it before plain text
        if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
            self._bos = [tokenizer.bos_token_id]

    def ids(self, prompt: Chat | Document, max_tokens: int | None = None) -> list[int]:
        """Return the tokens of a prompt without images. With no chat template, a chat is its last message's text."""
        if isinstance(prompt, Document):
            ids = self._encode(prompt.text, max_tokens)
        elif self._template:
            return self._encode(self.text(prompt), max_tokens)
        else:
            ids = self._encode(prompt.messages[-1]["content"], max_tokens)

        if ids[:1] == self._bos:
            return ids
        return self._bos + ids

    def with_images(self, prompt: Chat | Document, max_tokens: int | None = None) -> PromptIds:
        """Return the tokens of a prompt that may have images, together with those images.

        Raise `PromptTooLong` if it has more than `max_tokens`. The time for that does not grow with the excess.
        """
        if self._vision and isinstance(prompt, Chat):
            images = images_in(prompt)
            ids = self._encode(self._vision.expand_image_tokens(self.text(prompt), images), max_tokens)
            prompt_ids = PromptIds(ids, self._vision.images_in_tokens(ids, images))
        else:
            prompt_ids = PromptIds(self.ids(prompt, max_tokens))
        if max_tokens is not None and len(prompt_ids) > max_tokens:
            raise PromptTooLong(f"{len(prompt_ids):,} tokens", max_tokens)
        return prompt_ids

    def text(self, chat: Chat, *, awaits_reply: bool = True) -> str:
        """Return the chat as the template renders it under the run's rules. `awaits_reply` adds a reply's opening."""
        chat = self.rules.applied(chat)
        messages = chat.messages
        if not self.template.takes_inline_thoughts:
            messages = [with_thought_apart(message) for message in messages]
        text = self.template.render(messages, chat.tools, add_generation_prompt=awaits_reply, **chat.options)
        return text + chat.opening

    def reply_ids(self, texts: Sequence[str], stops: Sequence[int]) -> list[list[int]]:
        """Return, for each text, the tokens that the model would generate to reply with it, up to its end token."""
        vocabulary = Vocabulary(self.tokenizer, self.template, {}, ())
        renderer = Renderer(vocabulary, stops, as_trl=False)
        replies = []
        for text in texts:
            marked = renderer.reply([QUESTION], [{"role": "assistant", "content": text}], None, {}, [])
            ids, ((start, end),) = self._encoder.with_spans(marked.text, marked.spans)
            replies.append(ids[start:end])
        return replies

    def _encode(self, text: str, max_tokens: int | None) -> list[int]:
        """Return a text's tokens. Count those of a long text piece by piece first, and stop once they are too many."""
        if max_tokens is not None and len(text) > _CHARACTERS_PER_PIECE:
            least_tokens = 0
            for start in range(0, len(text), _CHARACTERS_PER_PIECE):
                least_tokens += len(self._encoder.ids(text[start : start + _CHARACTERS_PER_PIECE])) - _TOKENS_PER_CUT
                if least_tokens > max_tokens:
                    raise PromptTooLong(f"over {least_tokens:,} tokens", max_tokens)
        return self._encoder.ids(text)

    @property
    def template(self) -> ChatTemplate:
        """The chat template. Use this only with a tokenizer that has one."""
        assert self._template
        return self._template
