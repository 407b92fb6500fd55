"""Talk to a run's model.

Usage: python -m recipes.chat run=DIR [prompt=TEXT] [compare=true] [KEY=VALUE ...]

  run=DIR               or an adapter that plain PEFT made, as a folder or a hub id
  prompt=TEXT           answer this once, as for text that is piped in
  image=FILE            an image to ask about, or its web address; or several, as [a.png,b.png]
  compare=true          show the base model's reply beside it
  system_prompt=TEXT    instead of the run's own
  temperature=0         above 0, replies are sampled
  max_new_tokens=auto   512, or twice the longest reply that the run learnt
  classes=auto          false lets a run that learnt a closed set of labels answer freely
  schema=auto           a JSON Schema file that replies must fit; auto is the shape that the run learnt, or false
  mode=auto             chat, or text to go on from what is typed; auto is text after training on plain text
  devices=, precision=  as in training, but several devices share one model's layers
  checkpoint=best       or last, or a step; also of a run that has not finished
  base=DIR              where the base model or the earlier run is, if it has moved
  allow_code=true       for a model that brings code of its own
  json=true             print one JSON object

In a conversation, /new starts again, Ctrl-C stops a reply, and /exit or Ctrl-D ends it.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from recipes.cli.tool import CLASSES_OPTION, DEVICE_KEYS, RUN_OPTIONS, SCHEMA_OPTION, Option, number_or_auto, run_tool
from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.errors import UserError
from recipes.data.formats.column_templates import IMAGE_MARKER
from recipes.data.rules_of_run import prompt_rules_of
from recipes.images.references import Image
from recipes.images.sources import ImageReader
from recipes.inference.conversation import Conversation
from recipes.inference.display import showing_replies
from recipes.inference.loading import load_models
from recipes.inference.responder import Responder, default_token_limit
from recipes.inference.schema_option import chosen_schema, names_a_file
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.opening import open_run
from recipes.terminal.console import aside, say, show_error
from recipes.terminal.progress import busy

if TYPE_CHECKING:
    from recipes.inference.models import Models, Side

_HELP = "/new starts again, Ctrl-C stops a reply, and /exit or Ctrl-D ends it."
_NOT_GIVEN = "\0"  # the default of an option that may be given empty. No command line can hold this character
_OPTIONS: dict[str, Option] = {
    **RUN_OPTIONS,
    "prompt": _NOT_GIVEN,
    "system_prompt": _NOT_GIVEN,
    "temperature": 0.0,
    "image": "",
    "compare": ("false", "true"),
    "max_new_tokens": "auto",
    "mode": ("auto", "chat", "text"),
    **CLASSES_OPTION,
    **SCHEMA_OPTION,
}
_MIN_TOKEN_LIMIT = 512


def chat(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    """Answer a single question and return it with its reply, or else hold a conversation in the terminal."""
    run = open_run(options)
    images = _read_images(options["image"])
    question = _single_question(options, has_images=bool(images))
    session = _start_session(run, options, overrides, images)
    if question is not None:
        return session.answer(question)

    if session.conversation.is_chat:
        say(f"{run.folder} is listening.\n{_HELP}", "dim")
    else:
        say(f"{run.folder} goes on from your text.\n{_HELP}", "dim")
    _converse(session)
    return {}


@dataclass(frozen=True)
class _Session:
    """The loaded models, the conversation with them, and the settings for their replies."""

    models: Models
    responder: Responder
    sides: tuple[Side, ...]  # the models that reply: the tuned one, and perhaps the base model too
    conversation: Conversation
    max_new_tokens: int
    temperature: float

    def answer(self, question: str) -> dict[str, Any]:
        """Show each model's reply as it is generated, add the turn to the conversation, and return it for `json=true`.

        Both models see the tuned model's earlier replies, so that they answer the same prompt.
        """
        if self.conversation.images:  # they go at the start of the message, wherever its markers are
            question = re.sub(rf"\n?{IMAGE_MARKER}\n?", "", question)
        prompt, left_out = self.conversation.prompt(question)
        if left_out:
            aside(f"note: the model has no room for the first {left_out} of the earlier turns")
        limit = self.max_new_tokens
        if self.models.max_positions:
            limit = min(limit, self.models.max_positions - len(prompt))

        replies = {}
        with showing_replies(self.sides) as show:
            for side in self.sides:
                show(side, "")
                with self.models.using(side) as model:
                    (replies[side],) = self.responder.replies(
                        model,
                        [prompt],
                        limit,
                        freely=side == "base",
                        temperature=self.temperature,
                        on_text=functools.partial(show, side),
                    )
        for side, reply in replies.items():
            if not reply.has_ended:
                aside(f"note: the {side} model's reply had not ended after {limit:,} tokens")

        tuned = replies["tuned"]
        self.conversation.turns.append((question, tuned.text))
        result: dict[str, Any] = {"prompt": question, "reply": tuned.text, "ended": tuned.has_ended}
        if "base" in replies:
            result["base"] = {"reply": replies["base"].text, "ended": replies["base"].has_ended}
        return result


def _start_session(run: FinishedRun, options: dict[str, str], overrides: list[str], images: list[Image]) -> _Session:
    """Load the run's models, print the notes on how they will answer, and return a session with no turns yet."""
    config = compose(DEFAULT_RECIPE, overrides, names_data=True)
    max_new_tokens = number_or_auto(options, "max_new_tokens") or default_token_limit(run, _MIN_TOKEN_LIMIT)
    is_chat = _is_chat(run, options["mode"], has_images=bool(images))
    takes_classes = is_chat and options["classes"] == "auto"
    schema = None
    if is_chat or names_a_file(options["schema"]):
        schema = chosen_schema(options["schema"], run)
    rules = prompt_rules_of(run)
    if options["system_prompt"] != _NOT_GIVEN:
        rules = replace(rules, system_prompt=_valid_unicode(options["system_prompt"]))
    compares = options["compare"] == "true"
    sides: tuple[Side, ...] = ("tuned", "base") if compares else ("tuned",)

    with busy("loading the model"):
        models, notes = load_models(run, config, with_base=compares, keeps_both=compares)
        if is_chat and not models.tokens.tokenizer.chat_template:
            raise UserError("this model has no chat template. Give it text alone to go on from, with mode=text.")
        if images:
            models.enable_vision()
        responder = Responder(
            run, models.tokens.tokenizer, models.vision, rules=rules, takes_classes=takes_classes, schema=schema
        )
        for side in sides:
            with models.using(side):  # loads it now, rather than at the first question
                pass
    if is_chat:
        notes += responder.notes()
    for note in notes:
        aside(f"note: {note}")

    max_prompt = models.max_positions
    if max_prompt:  # keep room for the reply, but at most a quarter of the model's positions
        max_prompt -= min(max_new_tokens, max_prompt // 4)
    conversation = Conversation(responder.prompter, is_chat, max_prompt, images)
    return _Session(models, responder, sides, conversation, max_new_tokens, float(options["temperature"]))


def _is_chat(run: FinishedRun, mode: str, *, has_images: bool) -> bool:
    """Return whether a question goes through the chat template, rather than being continued as plain text."""
    if has_images:
        return True
    if mode == "auto":
        return not run.learnt_plain_text
    return mode == "chat"


def _read_images(setting: str) -> list[Image]:
    """Read the images that `image=` names: one file or web address, or a list such as [a.png,b.png]."""
    names = [setting]
    if setting.startswith("[") and setting.endswith("]"):
        names = setting[1:-1].split(",")
    return [ImageReader(fetches=True).read(name) for name in names if name]


def _single_question(options: dict[str, str], *, has_images: bool) -> str | None:
    """Return the question from `prompt=` or from piped input, or None if a conversation is to be held instead."""
    if options["prompt"] != _NOT_GIVEN:
        text = options["prompt"]
    elif not sys.stdin.isatty():
        text = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
        if "\n" in text.strip():
            aside("note: these lines are one prompt. For an answer to each, use predict with dataset.path=FILE to=FILE")
    elif options["json"] == "false":
        return None
    else:
        text = ""

    question = _valid_unicode(text).strip()
    if not question and not has_images:
        raise UserError("there is nothing to answer. Give prompt=TEXT or pipe text in, or start it in a terminal.")
    return question


def _valid_unicode(typed: str) -> str:
    """Return typed text with its lone surrogates decoded as UTF-8.

    Under another locale, Python passes on bytes that it cannot decode as lone surrogates, which no tokenizer takes.
    """
    return typed.encode(errors="surrogateescape").decode(errors="replace")


def _converse(session: _Session) -> None:
    """Read questions and commands from the terminal, and answer each, until /exit or the end of the input."""
    with suppress(ImportError):
        importlib.import_module("readline")  # gives `input` its editing keys and its history
    while True:
        try:
            typed = _valid_unicode(input("\n> ")).strip()
        except EOFError:
            say("")
            return
        except KeyboardInterrupt:  # Ctrl-C may have been meant for a reply that had just ended, so do not exit
            say(f"\n{_HELP}", "dim")
            continue

        try:
            if typed in ("/exit", "/quit"):
                return
            if typed == "/new":
                session.conversation.turns.clear()
            elif typed in ("/help", "/?"):
                say(_HELP, "dim")
            elif typed:
                session.answer(typed)
        except KeyboardInterrupt:
            aside("stopped, and left out of the conversation")
        except UserError as error:
            show_error(error)


if __name__ == "__main__":
    sys.exit(run_tool(chat, __doc__, _OPTIONS, sys.argv[1:], overrides=DEVICE_KEYS))
