"""The trial of `predict`: the real command on this machine's device, against a plain loop on the CPU."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

from recipes.core.errors import RunError
from recipes.run_folder.folder import MODEL

_NEW_TOKENS = 8
_ANSWERS, _EXPECTED = "answers.jsonl", "expected.json"


def predict_both_ways(run: Path, prompts: Path, folder: Path) -> None:
    """Write both sets of replies into `folder`."""
    folder.mkdir()
    command = [sys.executable, "-m", "recipes.predict", f"run={run}", f"dataset.path={prompts}"]
    command += [f"to={folder / _ANSWERS}", f"max_new_tokens={_NEW_TOKENS}", "classes=false"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise RunError(f"predict exited with {done.returncode}: {last_words}")
    asked = [json.loads(line)["prompt"] for line in prompts.read_text(encoding="utf-8").splitlines()]
    (folder / _EXPECTED).write_text(json.dumps(_plain_replies(run / MODEL, asked)), encoding="utf-8")


def count_same_replies(folder: Path) -> tuple[int, int]:
    """How many of `predict`'s replies are the plain loop's, and how many there are."""
    expected = json.loads((folder / _EXPECTED).read_bytes())
    answers = [json.loads(line)["prediction"] for line in (folder / _ANSWERS).read_bytes().splitlines()]
    return sum(ours == plain for ours, plain in zip(answers, expected, strict=True)), len(expected)


def _plain_replies(adapter: Path, prompts: list[str]) -> list[str]:
    """By transformers and PEFT alone, one prompt at a time."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model = AutoPeftModelForCausalLM.from_pretrained(adapter)
    tokenizer, replies = AutoTokenizer.from_pretrained(adapter), []
    for prompt in prompts:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**inputs, max_new_tokens=_NEW_TOKENS)[0, inputs["input_ids"].shape[1] :]
        replies.append(tokenizer.decode(reply, clean_up_tokenization_spaces=False).removesuffix(tokenizer.eos_token))
    return replies
