"""Whether an export is the run's model: both read the same text, and their logits are compared."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from recipes.core.config import Precision
from recipes.core.errors import RunError
from recipes.data.examples import BrokenRow, Chat
from recipes.data.prompt_rules import PromptRules
from recipes.images.vision import Vision
from recipes.inference.conversation import Conversation
from recipes.inference.prompting import Prompter
from recipes.models.vocabulary import AddedTokens

_QUESTION = "Who are you, and what is 12 times 34? Danke, 谢谢!"
_MOST_TOKENS = 64
# Of the logits' own spread.
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}


def probe(tokens: AddedTokens, vision: Vision | None) -> tuple[list[int], dict[str, torch.Tensor]]:
    """A prompt as the export's template writes it, with the tokens that the run added; and the inputs of its image."""
    images = [vision.probe] if vision else []
    conversation = Conversation(Prompter(tokens.tokenizer, PromptRules(), vision), is_chat=True, images=images)
    ids = [
        *conversation.prompt(_QUESTION)[0][0 if vision else -_MOST_TOKENS :],
        *tokens.ids[:_MOST_TOKENS],
        tokens.stop_token_id,
    ]
    return ids, vision.inputs(torch.tensor([ids]), images) if vision else {}


def check_prompts(of_run: Prompter, exported_tokenizer: Any) -> None:
    """The export's template alone must write a message, bare or inside `dataset.prompt`, as the run's rules do."""
    of_export, bare = Prompter(exported_tokenizer, PromptRules()), Chat([{"role": "user", "content": _QUESTION}])
    for chat in (bare, of_run.rules.applied(bare)):
        with suppress(BrokenRow):  # a template that refuses such a chat refuses it in both
            if (ours := of_run.text(chat)) != (theirs := of_export.text(chat)):
                raise RunError(f"the export's template writes {theirs!r} for {ours!r}, so it was not kept.")


def checked_difference(of_run: torch.Tensor, of_export: torch.Tensor, precision: Precision) -> dict[str, float]:
    """The largest between two logits, and the error as a share of their spread."""
    ours, theirs = (logits - logits.mean(-1, keepdim=True) for logits in (of_run, of_export))
    errors = (ours - theirs).norm(dim=-1) / ours.norm(dim=-1)
    # In 16 bits, a token that was close to another expert may go there.
    error = float(errors.max() if precision == "fp32" else errors.median())
    if not (of_export.isfinite().all() and error <= TOLERANCE[precision]):
        raise RunError(
            f"the merged model's logits are {error:.2%} off the run's, so it was not kept. "
            + ("Load the run's model/ with PEFT instead." if precision == "fp32" else "Add precision=fp32.")
        )
    return {"logit_difference": float((of_run - of_export).abs().max()), "logit_error": error}
