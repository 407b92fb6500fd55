"""Token ids for a prompt, built as the run's training rows were."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from recipes.data.examples import Chat, Document, Message, images_in, with_system_prompt
from recipes.data.tokenize.encoder import Encoder
from recipes.data.tokenize.rendering import Renderer
from recipes.data.tokenize.template import QUESTION, ChatTemplate, rewrite
from recipes.data.tokenize.thinking import with_thought_apart
from recipes.data.tokenize.tokenizer import Vocabulary
from recipes.images.references import PromptIds
from recipes.images.vision import Vision
from recipes.run_folder.finished_run import FinishedRun

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})


class Prompter:
    def __init__(
        self,
        run: FinishedRun,
        tokenizer: PreTrainedTokenizerBase,
        system_prompt: str | None,
        vision: Vision | None = None,
    ) -> None:
        self.tokenizer, self._run, self._system_prompt = tokenizer, run, system_prompt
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
        options = {**self._run.template_options, **chat.options}
        return self.template.render(
            self._opened(chat.messages), chat.tools, add_generation_prompt=awaits_reply, **options
        )

    def reply_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """What the model would write to give each of these replies, up to its end token."""
        vocabulary = Vocabulary(self.tokenizer, self.template, {}, ())
        renderer, replies = Renderer(vocabulary, self._run.stop_token_ids, as_trl=False), []
        for text in texts:
            marked = renderer.reply([QUESTION], [{"role": "assistant", "content": text}], None, {}, [])
            ids, ((start, end),) = self._encoder.with_spans(marked.text, marked.spans)
            replies.append(ids[start:end])
        return replies

    @property
    def template(self) -> ChatTemplate:
        assert self._template
        return self._template

    def _opened(self, messages: list[Message]) -> list[Message]:
        messages = messages if self.template.takes_inline_thoughts else list(map(with_thought_apart, messages))
        return with_system_prompt(messages, self._system_prompt)


def write_defaults_into_template(run: FinishedRun, tokenizer: PreTrainedTokenizerBase) -> None:
    """The run's system prompt and switches, so that any server gives the model what training gave it."""
    lines = [
        f"{{%- set {name} = {name} if {name} is defined else {_in_jinja(value)} -%}}"
        for name, value in run.template_options.items()
        if name.isidentifier()
    ]
    if run.dataset.system_prompt and not run.learnt_plain_text:
        system = f"{{'role': 'system', 'content': {_in_jinja(run.dataset.system_prompt)}}}"
        has_own = "messages[0]['role'] in ['system', 'developer']"
        lines.append(f"{{%- set messages = messages if {has_own} else [{system}] + messages -%}}")
    if lines and tokenizer.chat_template:
        rewrite(tokenizer, lambda source: "\n".join(lines).removesuffix("-%}") + "%}\n" + source)


def _in_jinja(value: object) -> str:
    """With only the escapes that llama.cpp's Jinja knows too."""
    if not isinstance(value, str):
        return json.dumps(value)
    return f'"{value.translate(_ESCAPES)}"'
