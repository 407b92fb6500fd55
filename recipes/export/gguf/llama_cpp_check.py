"""Tries a GGUF file in llama.cpp's server: the tokens that it makes of a chat, and what it predicts."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS
from recipes.data.examples import Chat, Document
from recipes.export.gguf.samples import CHATS_BY_FEATURE, QUESTION, Samples, first_difference
from recipes.export.lazy import LazyModel
from recipes.export.programs import CheckFailed, Post, serving
from recipes.inference.prompting import Prompter
from recipes.terminal.progress import report_progress

_MIN_AGREEMENT = 0.8  # the share of tokens at which a file that is not quantized must predict what the run predicts
_TOKENS_PER_BATCH = 1024  # each token gets logits for the whole vocabulary


@dataclass(frozen=True)
class ReferenceScore:
    """What the merged model, run by transformers, predicts for one token of a held-out reply."""

    position: int  # of the token in its row
    likeliest_token: int
    log_probability: float  # of the row's own token


@dataclass(frozen=True)
class _TokenComparison:
    """How llama.cpp and the run's model did on one token of a held-out reply."""

    agree: bool  # on which token is likeliest
    run_loss: float
    llama_cpp_loss: float


def reference_scores(model: LazyModel, rows: Sequence[Row]) -> list[list[ReferenceScore]]:
    """Return, for each row, what the model predicts at each token that carries loss."""
    longest = max((len(row["input_ids"]) for row in rows), default=1)
    batch_size = max(1, _TOKENS_PER_BATCH // longest)
    scores = []
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        batch_logits = model.logits([row["input_ids"] for row in batch], "scoring held-out rows")
        for row, logits in zip(batch, batch_logits, strict=True):
            scores.append(_score_row(row["labels"], logits))
    return scores


def _score_row(labels: Sequence[int], logits: Any) -> list[ReferenceScore]:
    """Return the score of each token with loss in one row. The logits at a position predict the next token."""
    positions = [position for position, label in enumerate(labels) if label != NO_LOSS]
    log_probabilities = logits[[position - 1 for position in positions]].log_softmax(-1)
    return [
        ReferenceScore(position, int(predicted.argmax()), float(predicted[labels[position]]))
        for position, predicted in zip(positions, log_probabilities, strict=True)
    ]


def check_in_llama_cpp(
    program: str,
    file: Path,
    prompter: Prompter,
    samples: Samples,
    references: list[list[ReferenceScore]],
    *,
    is_chat: bool,
    is_quantized: bool,
) -> dict[str, Any]:
    """Serve the GGUF file with llama-server, and return how its predictions on held-out rows compare with the run's.

    Raise `CheckFailed` if it tokenizes a prompt differently from training, or if a file that is not quantized too often
    predicts another token than the run does.
    """
    context_size = max([256, *(len(row["input_ids"]) + 2 for row in samples.rows)])
    prompts: list[Chat | Document] = []
    if is_chat:
        prompts += samples.chats
        prompts += CHATS_BY_FEATURE.values()
    else:
        prompts.append(Document(QUESTION["content"]))

    def command(port: int, key: str) -> tuple[list[object], dict[str, str]]:
        """Return llama-server's command line and environment variables."""
        address = ["--host", "127.0.0.1", "--port", port]
        settings = ["--ctx-size", context_size, "--parallel", 1, "--no-warmup"]
        return [program, "--model", file, "--jinja", *address, *settings], {"LLAMA_API_KEY": key}

    report_progress("trying it in llama.cpp")
    with serving(command, "health") as post:
        for prompt in prompts:
            _check_tokens(post, prompter, prompt)
        compared = list(_compare_predictions(post, prompter.tokenizer, samples.rows, references))

    counts = {"held_out_prompts": len(samples.chats), "prompts": len(prompts), "tokens": len(compared)}
    if not compared:
        return counts
    agreement = statistics.fmean(token.agree for token in compared)
    run_loss = statistics.fmean(token.run_loss for token in compared)
    loss = statistics.fmean(token.llama_cpp_loss for token in compared)
    if agreement < _MIN_AGREEMENT and not is_quantized:
        raise CheckFailed(
            f"llama.cpp's likeliest token is the run's for only {agreement:.0%} of {len(compared)} tokens."
        )
    return counts | {"top_token_agreement": agreement, "run_loss": run_loss, "loss": loss, "loss_cost": loss - run_loss}


def _check_tokens(post: Post, prompter: Prompter, prompt: Chat | Document) -> None:
    """Raise `CheckFailed` unless llama.cpp's server turns the prompt into the tokens that training would.

    The request has only messages, and /apply-template reads it as /v1/chat/completions does.
    """
    expected = prompter.ids(prompt)
    if isinstance(prompt, Chat):
        messages = prompt.messages
    else:
        messages = [{"role": "user", "content": prompt.text}]
    text = post("apply-template", messages=messages)["prompt"]
    actual = post("tokenize", content=text, add_special=True)["tokens"]

    if actual != expected:
        expected_text = "|".join(prompter.tokenizer.convert_ids_to_tokens(expected))
        actual_text = "|".join(prompter.tokenizer.convert_ids_to_tokens(actual))
        raise CheckFailed(f"llama.cpp makes other tokens of a prompt: {first_difference(expected_text, actual_text)}.")


def _compare_predictions(
    post: Post, tokenizer: Any, rows: Sequence[Row], references: list[list[ReferenceScore]]
) -> Iterator[_TokenComparison]:
    """Have llama.cpp's server score each token in `references`, and yield its result beside the run's.

    The server scores only tokens that it generates, so a large logit bias forces it to generate the row's own token.
    """
    for number, (row, row_references) in enumerate(zip(rows, references, strict=True)):
        report_progress("trying it in llama.cpp", number / len(rows))
        for reference in row_references:
            token = row["labels"][reference.position]
            if "\N{REPLACEMENT CHARACTER}" in tokenizer.decode(token):  # the server cannot return part of a character
                continue
            response = post(
                "completion",
                prompt=row["input_ids"][: reference.position],
                n_predict=1,
                n_probs=1,
                temperature=0,
                logit_bias=[[token, 1000]],
            )
            scores = response.get("completion_probabilities")
            if scores and scores[0]["id"] == token:
                yield _TokenComparison(
                    agree=scores[0]["top_logprobs"][0]["id"] == reference.likeliest_token,
                    run_loss=-reference.log_probability,
                    llama_cpp_loss=-scores[0]["logprob"],
                )
