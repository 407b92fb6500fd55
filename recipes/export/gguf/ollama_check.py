"""Tries a Modelfile in an Ollama server with a temporary store, so that the user's own models are left alone."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from recipes.data.examples import Chat
from recipes.export.gguf.samples import CHATS_BY_FEATURE, QUESTION, Samples, first_difference
from recipes.export.programs import CheckFailed, Post, run_program, serving
from recipes.inference.prompting import Prompter
from recipes.terminal.progress import report_progress

_MODEL_NAME = "check"
_MAX_HELD_OUT_CHATS = 3


def check_in_ollama(program: str, folder: Path, prompter: Prompter, samples: Samples, features: Collection[str]) -> int:
    """Load the export in `folder` into Ollama, and raise `CheckFailed` unless it writes prompts as training did.

    It tries a few held-out chats, and a chat for each of the template's `features`. Return the number of chats tried.
    """
    chats = samples.chats[:_MAX_HELD_OUT_CHATS]
    for feature, chat in CHATS_BY_FEATURE.items():
        if feature in features:
            chats.append(chat)

    report_progress("trying it in Ollama")
    with tempfile.TemporaryDirectory(dir=folder.parent) as home:
        variables = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}

        def command(port: int, _: str) -> tuple[list[object], dict[str, str]]:
            """Return the server's command line and environment. The port stays in `variables` for `ollama create`."""
            variables["OLLAMA_HOST"] = f"127.0.0.1:{port}"
            return [program, "serve"], variables

        with serving(command, "api/version") as post:
            create = [program, "create", _MODEL_NAME, "--file", folder / "Modelfile"]
            run_program(create, "Add check=false to keep the export.", {**os.environ, **variables})
            for chat in chats:
                _check_chat(post, prompter, chat)
            if "thinking" in features:
                without_thinking = Chat([QUESTION], options=dict(prompter.template.thinking.off))
                _check_chat(post, prompter, without_thinking, think=False)
    return len(chats)


def _check_chat(post: Post, prompter: Prompter, chat: Chat, **request_fields: Any) -> None:
    """Raise `CheckFailed` if Ollama's prompt for the chat differs from training's, in its text or its token count.

    The request has only the chat's messages and `request_fields`, so Ollama's own defaults apply as they do for a user.
    """
    request = {"model": _MODEL_NAME, "messages": chat.messages, "stream": False, **request_fields}
    expected_text = prompter.text(chat)
    expected_count = len(prompter.ids(chat))

    response = post("api/chat", **request, _debug_render_only=True)
    text = response.get("_debug_info", {}).get("rendered_template")
    if text is not None and expected_text not in (text, f"{prompter.tokenizer.bos_token}{text}"):
        raise CheckFailed(f"Ollama writes another prompt: {first_difference(expected_text, text)}.")

    count = post("api/chat", **request, options={"num_predict": 1}).get("prompt_eval_count")
    if count is not None and count != expected_count:
        raise CheckFailed(f"Ollama makes {count} tokens of a prompt that had {expected_count} in training.")
