"""The trial of `predict`, which compares the real command on this machine's device with a plain loop on the CPU."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from recipes.config.presets import ROOT
from recipes.core.errors import RunError
from recipes.run_folder.folder import MODEL

_NEW_TOKENS = 8
_ANSWERS = "answers.jsonl"  # the replies of `predict`
_EXPECTED = "expected.json"  # the replies of the plain loop


def predict_both_ways(run: Path, prompts: Path, folder: Path) -> None:
    """Have a run's model answer a file of prompts by `predict` and by a plain loop. Write the replies into `folder`."""
    folder.mkdir()
    command = [
        sys.executable,
        "-P",  # so that nothing in the current folder hides our packages
        "-m",
        "tunewright",
        "predict",
        f"run={run}",
        f"dataset.path={prompts}",
        f"to={folder / _ANSWERS}",
        f"max_new_tokens={_NEW_TOKENS}",
        "classes=false",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, str(ROOT)])}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise RunError(f"predict exited with {process.returncode}: {last_line}")

    prompt_texts = [json.loads(line)["prompt"] for line in prompts.read_text(encoding="utf-8").splitlines()]
    expected = _plain_replies(run / MODEL, prompt_texts)
    (folder / _EXPECTED).write_text(json.dumps(expected), encoding="utf-8")


def count_same_replies(folder: Path) -> tuple[int, int]:
    """Return how many of `predict`'s replies in a folder equal the plain loop's, and how many replies there are."""
    expected = json.loads((folder / _EXPECTED).read_bytes())
    answers = [json.loads(line)["prediction"] for line in (folder / _ANSWERS).read_bytes().splitlines()]
    same_count = sum(answer == plain for answer, plain in zip(answers, expected, strict=True))
    return same_count, len(expected)


def _plain_replies(adapter: Path, prompts: list[str]) -> list[str]:
    """Return an adapter's reply to each prompt, generated one at a time by transformers and PEFT alone."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model = AutoPeftModelForCausalLM.from_pretrained(adapter)
    tokenizer = AutoTokenizer.from_pretrained(adapter)

    replies = []
    for prompt in prompts:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        prompt_length = inputs["input_ids"].shape[1]
        output_ids = model.generate(**inputs, max_new_tokens=_NEW_TOKENS)
        reply = tokenizer.decode(output_ids[0, prompt_length:], clean_up_tokenization_spaces=False)
        replies.append(reply.removesuffix(tokenizer.eos_token))
    return replies
