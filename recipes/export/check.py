"""Checks that an export is the run's model: both read the same text, and their logits are compared."""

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
_INSTRUCTIONS = "Be brief."
_MAX_TOKENS = 64  # of the test prompt, and again of the added tokens
# The largest error that an export's logits may have, as a share of their own spread.
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}


def probe_inputs(tokens: AddedTokens, vision: Vision | None) -> tuple[list[int], dict[str, torch.Tensor]]:
    """Return the token ids on which logits are compared, and the model's inputs for a test image if there is `vision`.

    The ids are a question as the export's template writes it, then the tokens that the run added, then the stop token.
    """
    images = [vision.probe] if vision else []
    conversation = Conversation(Prompter(tokens.tokenizer, PromptRules(), vision), is_chat=True, images=images)
    prompt, _ = conversation.prompt(_QUESTION)
    ending = [*tokens.ids[:_MAX_TOKENS], tokens.stop_token_id]
    if not vision:
        return [*prompt[-_MAX_TOKENS:], *ending], {}

    ids = [*prompt, *ending]  # uncut, since the image needs all of its tokens
    return ids, vision.inputs(torch.tensor([ids]), images)


def check_prompts(run_prompter: Prompter, exported_tokenizer: Any) -> None:
    """Raise a `RunError` unless the export's chat template alone writes the prompts that the run's rules write.

    It tries a bare message, the same message already put inside `dataset.prompt`, and a caller's own instructions as a
    system message and as a developer message.
    """
    export_prompter = Prompter(exported_tokenizer, PromptRules())
    bare = Chat([{"role": "user", "content": _QUESTION}])
    applied = run_prompter.rules.applied(bare)
    with_system = Chat([{"role": "system", "content": _INSTRUCTIONS}, *bare.messages])
    with_developer = Chat([{"role": "developer", "content": _INSTRUCTIONS}, *bare.messages])
    for chat, as_sent in ((bare, bare), (applied, applied), (with_system, with_system), (with_system, with_developer)):
        with suppress(BrokenRow):  # a template that refuses this chat refuses it for the run and the export alike
            expected = run_prompter.text(chat)
            actual = export_prompter.text(as_sent)
            if actual != expected:
                raise RunError(f"the export's template writes {actual!r} for {expected!r}, so it was not kept.")


def check_logits(run_logits: torch.Tensor, export_logits: torch.Tensor, precision: Precision) -> dict[str, float]:
    """Raise a `RunError` if the export's logits are further from the run's than its precision allows.

    Return the largest difference between two logits, and the error as a share of the logits' spread.
    """
    expected = run_logits - run_logits.mean(-1, keepdim=True)
    actual = export_logits - export_logits.mean(-1, keepdim=True)
    token_errors = (expected - actual).norm(dim=-1) / expected.norm(dim=-1)
    if precision == "fp32":
        error = float(token_errors.max())
        fix = "Load the run's model/ with PEFT instead."
    else:
        # In 16 bits, a router may send a borderline token to another expert, so single tokens may be far off.
        error = float(token_errors.median())
        fix = "Add precision=fp32."

    is_close = export_logits.isfinite().all() and error <= TOLERANCE[precision]
    if not is_close:
        raise RunError(f"the merged model's logits are {error:.2%} off the run's, so it was not kept. {fix}")
    return {"logit_difference": float((run_logits - export_logits).abs().max()), "logit_error": error}
