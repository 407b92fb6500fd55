"""Tries a Modelfile in Ollama: a server of its own, with a store of its own, so the user's models are left alone."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from recipes.export.gguf.samples import CHATS, Samples, first_difference
from recipes.export.programs import CheckFailed, run_program, serving
from recipes.inference.prompting import Prompter
from recipes.terminal.progress import report_progress


def check_in_ollama(
    program: str, folder: Path, prompter: Prompter, samples: Samples, abilities: Collection[str]
) -> int:
    """Returns the number of prompts that it writes as training did."""
    chats = [*samples.chats[:3], *(chat for ability, chat in CHATS.items() if ability in abilities)]
    think = {"think": True} if "thinking" in abilities else {}
    report_progress("trying it in Ollama")
    with tempfile.TemporaryDirectory(dir=folder.parent) as home:
        variables = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}

        def command(port: int, _: str) -> tuple[list[object], dict[str, str]]:
            variables["OLLAMA_HOST"] = f"127.0.0.1:{port}"
            return [program, "serve"], variables

        with serving(command, "api/version") as post:
            create = [program, "create", "check", "--file", folder / "Modelfile"]
            run_program(create, "Add check=false to keep the export.", {**os.environ, **variables})
            for chat in chats:
                asked = {"model": "check", "messages": chat.messages, "stream": False, **think}
                switched = replace(chat, options=dict(prompter.template.thinking.on if think else {}))
                ours, ids = prompter.text(switched), prompter.ids(switched)
                theirs = (
                    post("api/chat", **asked, _debug_render_only=True).get("_debug_info", {}).get("rendered_template")
                )
                if theirs is not None and ours not in (theirs, f"{prompter.tokenizer.bos_token}{theirs}"):
                    raise CheckFailed(f"Ollama writes another prompt: {first_difference(ours, theirs)}.")
                counted = post("api/chat", **asked, options={"num_predict": 1}).get("prompt_eval_count")
                if counted not in (None, len(ids)):
                    raise CheckFailed(f"Ollama makes {counted} tokens of a prompt that had {len(ids)} in training.")
    return len(chats)
