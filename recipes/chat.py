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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from recipes.cli.tool import CLASSES_OPTION, DEVICE_KEYS, RUN_OPTIONS, Option, number_or_auto, run_tool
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
from recipes.inference.responder import Responder, token_limit
from recipes.run_folder.opening import open_run
from recipes.terminal.console import aside, say, show_error
from recipes.terminal.progress import busy

if TYPE_CHECKING:
    from recipes.inference.models import Models, Side

_KEYS = "/new starts again, Ctrl-C stops a reply, and /exit or Ctrl-D ends it."
_NOT_GIVEN = "\0"  # which no command line can hold
_OPTIONS: dict[str, Option] = RUN_OPTIONS | {"prompt": _NOT_GIVEN, "system_prompt": _NOT_GIVEN, "temperature": 0.0}
_OPTIONS |= {"image": "", "compare": ("false", "true"), "max_new_tokens": "auto", "mode": ("auto", "chat", "text")}
_OPTIONS |= CLASSES_OPTION
_LEAST_TOKEN_LIMIT = 512


def chat(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    run, images, compares = open_run(options), _images(options["image"]), options["compare"] == "true"
    question = _only_question(options, has_images=bool(images))
    config = compose(DEFAULT_RECIPE, overrides, names_data=True)
    longest = number_or_auto(options, "max_new_tokens") or token_limit(run, _LEAST_TOKEN_LIMIT)
    is_chat = bool(images) or (not run.learnt_plain_text if options["mode"] == "auto" else options["mode"] == "chat")
    rules, takes_classes = prompt_rules_of(run), is_chat and options["classes"] == "auto"
    if options["system_prompt"] != _NOT_GIVEN:
        rules = replace(rules, system_prompt=_as_text(options["system_prompt"]))
    sides: tuple[Side, ...] = ("tuned", "base") if compares else ("tuned",)
    with busy("loading the model"):
        models, notes = load_models(run, config, with_base=compares, keeps_both=compares)
        if is_chat and not models.tokens.tokenizer.chat_template:
            raise UserError("this model has no chat template. Give it text alone to go on from, with mode=text.")
        vision = models.take_images() if images else models.vision
        responder = Responder(run, models.tokens.tokenizer, vision, rules=rules, takes_classes=takes_classes)
        for side in sides:
            with models.using(side):
                pass
    if is_chat:
        notes += responder.notes()
    for note in notes:
        aside(f"note: {note}")

    max_prompt = models.max_positions and models.max_positions - min(longest, models.max_positions // 4)
    conversation = Conversation(responder.prompter, is_chat, max_prompt, images)
    answer = functools.partial(_answer, models, responder, sides, conversation, longest, float(options["temperature"]))
    if question is not None:
        return answer(question)
    say(f"{run.folder} {'is listening' if is_chat else 'goes on from your text'}.\n{_KEYS}", "dim")
    _converse(conversation, answer)
    return {}


def _images(named: str) -> list[Image]:
    is_list = named.startswith("[") and named.endswith("]")
    return [ImageReader(fetches=True).read(one) for one in (named[1:-1].split(",") if is_list else [named]) if one]


def _only_question(options: dict[str, str], *, has_images: bool) -> str | None:
    if options["prompt"] == _NOT_GIVEN and sys.stdin.isatty() and options["json"] == "false":
        return None
    piped = "" if options["prompt"] != _NOT_GIVEN or sys.stdin.isatty() else _piped()
    if "\n" in piped.strip():
        aside("note: these lines are one prompt. For an answer to each, use predict with dataset.path=FILE to=FILE")
    if (question := _as_text(options["prompt"].strip(_NOT_GIVEN) or piped).strip()) or has_images:
        return question
    raise UserError("there is nothing to answer. Give prompt=TEXT or pipe text in, or start it in a terminal.")


def _piped() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")


def _as_text(typed: str) -> str:
    """Under another locale Python hands on bytes as lone surrogates, which no tokenizer takes."""
    return typed.encode(errors="surrogateescape").decode(errors="replace")


def _converse(conversation: Conversation, answer: Callable[[str], object]) -> None:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives `input` its editing keys and its history
    while True:
        try:
            typed = _as_text(input("\n> ")).strip()
        except EOFError:
            say("")
            return
        except KeyboardInterrupt:  # it may have been meant for a reply that had just ended
            say(f"\n{_KEYS}", "dim")
            continue
        try:
            if typed in ("/exit", "/quit"):
                return
            if typed == "/new":
                conversation.turns.clear()
            elif typed in ("/help", "/?"):
                say(_KEYS, "dim")
            elif typed:
                answer(typed)
        except KeyboardInterrupt:
            aside("stopped, and left out of the conversation")
        except UserError as error:
            show_error(error)


def _answer(
    models: Models,
    responder: Responder,
    sides: tuple[Side, ...],
    conversation: Conversation,
    longest: int,
    temperature: float,
    question: str,
) -> dict[str, Any]:
    """Both models see the tuned one's earlier replies, so that they answer the same prompt."""
    question = re.sub(rf"\n?{IMAGE_MARKER}\n?", "", question) if conversation.images else question  # they come first
    prompt, left_out = conversation.prompt(question)
    if left_out:
        aside(f"note: the model has no room for the first {left_out} of the earlier turns")
    limit = min(longest, models.max_positions - len(prompt)) if models.max_positions else longest
    ask = functools.partial(responder.replies, prompts=[prompt], max_new_tokens=limit, temperature=temperature)
    replies = {}
    with showing_replies(sides) as show:
        for side in sides:
            show(side, "")
            with models.using(side) as model:
                (replies[side],) = ask(model, freely=side == "base", on_text=functools.partial(show, side))
    for side in (side for side in sides if not replies[side].has_ended):
        aside(f"note: the {side} model's reply had not ended after {limit:,} tokens")
    conversation.turns.append((question, replies["tuned"].text))
    said: dict[str, Any] = {side: {"reply": reply.text, "ended": reply.has_ended} for side, reply in replies.items()}
    return {"prompt": question, **said.pop("tuned"), **said}


if __name__ == "__main__":
    sys.exit(run_tool(chat, __doc__, _OPTIONS, sys.argv[1:], overrides=DEVICE_KEYS))
