"""Tries a GGUF file in llama.cpp's server: the tokens that it makes of a chat, and what it predicts."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS
from recipes.data.examples import Chat, Document
from recipes.export.gguf.samples import ASKED, CHATS, Samples, first_difference
from recipes.export.lazy import LazyModel
from recipes.export.programs import CheckFailed, Post, serving
from recipes.inference.prompting import Prompter
from recipes.terminal.progress import report_progress

# For each token with loss: its place, the run's likeliest token there, and its own log-probability.
Expected = list[list[tuple[int, int, float]]]
_LEAST_AGREEMENT = 0.8  # of a file that is not quantized
_TOKENS_AT_ONCE = 1024  # each gets a whole vocabulary's logits


def expected_of(model: LazyModel, rows: Sequence[Row]) -> Expected:
    expected = []
    size = max(1, _TOKENS_AT_ONCE // max((len(row["input_ids"]) for row in rows), default=1))
    for some in (rows[at : at + size] for at in range(0, len(rows), size)):
        for row, logits in zip(
            some, model.logits([row["input_ids"] for row in some], "scoring held-out rows"), strict=True
        ):
            places = [at for at, label in enumerate(row["labels"]) if label != NO_LOSS]
            scores = logits[[at - 1 for at in places]].log_softmax(-1)
            expected.append(
                [(at, int(one.argmax()), float(one[row["labels"][at]])) for at, one in zip(places, scores, strict=True)]
            )
    return expected


def check_in_llama_cpp(
    program: str,
    file: Path,
    prompter: Prompter,
    samples: Samples,
    expected: Expected,
    *,
    is_chat: bool,
    is_quantized: bool,
) -> dict[str, Any]:
    context = max([256, *(len(row["input_ids"]) + 2 for row in samples.rows)])

    def command(port: int, key: str) -> tuple[list[object], dict[str, str]]:
        place = ["--host", "127.0.0.1", "--port", port, "--ctx-size", context, "--parallel", 1, "--no-warmup"]
        return [program, "--model", file, "--jinja", *place], {"LLAMA_API_KEY": key}

    report_progress("trying it in llama.cpp")
    with serving(command, "health") as post:
        prompts: list[Chat | Document] = [*samples.chats, *CHATS.values()] if is_chat else [Document(ASKED["content"])]
        for prompt in prompts:
            _check_tokens(post, prompter, prompt)
        found = list(_predictions(post, prompter.tokenizer, samples.rows, expected))
    facts = {"held_out_prompts": len(samples.chats), "prompts": len(prompts), "tokens": len(found)}
    if not found:
        return facts
    agreement, run_loss, loss = map(statistics.fmean, zip(*found, strict=True))
    if agreement < _LEAST_AGREEMENT and not is_quantized:
        raise CheckFailed(f"llama.cpp's likeliest token is the run's for only {agreement:.0%} of {len(found)} tokens.")
    return facts | {"top_token_agreement": agreement, "run_loss": run_loss, "loss": loss, "loss_cost": loss - run_loss}


def _check_tokens(post: Post, prompter: Prompter, prompt: Chat | Document) -> None:
    ours, tokenizer = prompter.ids(prompt), prompter.tokenizer
    text = post("apply-template", messages=prompt.messages)["prompt"] if isinstance(prompt, Chat) else prompt.text
    if (theirs := post("tokenize", content=text, add_special=True)["tokens"]) != ours:
        spelt = ("|".join(tokenizer.convert_ids_to_tokens(ids)) for ids in (ours, theirs))
        raise CheckFailed(f"llama.cpp makes other tokens of a prompt: {first_difference(*spelt)}.")


def _predictions(
    post: Post, tokenizer: Any, rows: Sequence[Row], expected: Expected
) -> Iterator[tuple[bool, float, float]]:
    """The server scores only what it generates, so it is made to generate each token of the reference."""
    for number, (row, tokens) in enumerate(zip(rows, expected, strict=True)):
        report_progress("trying it in llama.cpp", number / len(rows))
        for at, likeliest, log_probability in tokens:
            if "\N{REPLACEMENT CHARACTER}" in tokenizer.decode(row["labels"][at]):  # it cannot answer half a letter
                continue
            forced = {"n_predict": 1, "n_probs": 1, "temperature": 0, "logit_bias": [[row["labels"][at], 1000]]}
            scores = post("completion", prompt=row["input_ids"][:at], **forced).get("completion_probabilities")
            if scores and scores[0]["id"] == row["labels"][at]:
                yield scores[0]["top_logprobs"][0]["id"] == likeliest, -log_probability, -scores[0]["logprob"]
