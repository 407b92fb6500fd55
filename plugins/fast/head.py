"""A frozen language-model head on a CPU, in two matmuls where TRL's takes three, and with the CPU's fastest routine.

A token's log-probability depends on that token's state alone. So its gradient with respect to that state can be
computed in the forward pass, while the probabilities are at hand, and the backward pass has only to scale it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from plugins.fast.matmul import matmul
from recipes.compat.patching import TRLS_HEAD

_LOGITS_AT_ONCE = 1 << 24


class _Arguments(NamedTuple):
    """What TRL passes to its fused head, in TRL's order."""

    states: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    softcap: float | None
    logit_scale: float
    wanted: tuple[str, ...]  # the names of the results to compute beside the log-probabilities
    support_ids: Tensor | None
    score_ids: Tensor | None


class _Scores(NamedTuple):
    """Results for each token: a gradient, and then TRL's results in TRL's order. One that is not needed is None."""

    gradient: Tensor | None  # of the token's log-probability, with respect to its state
    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None


def cpu_head(*arguments: Any) -> Any:
    """Score tokens as TRL's fused head does. Calls that the faster way does not cover go on to TRL's head."""
    if len(arguments) == len(_Arguments._fields):
        call = _Arguments(*arguments)
        if _is_plain_frozen_head(call):
            needs_gradient = torch.is_grad_enabled() and call.states.requires_grad
            return *_Head.apply(needs_gradient, *arguments), None  # TRL's last result is for `score_ids`
    return TRLS_HEAD.apply(*arguments)


def _is_plain_frozen_head(call: _Arguments) -> bool:
    """Return whether the call is for a frozen head on a CPU, with no bias and no scaled, capped or selected logits."""
    has_plain_logits = (
        call.bias is None and call.temperature == 1.0 and call.softcap is None and call.logit_scale == 1.0
    )
    selects_nothing = call.support_ids is None and call.score_ids is None
    return has_plain_logits and selects_nothing and call.states.is_cpu and not call.weight.requires_grad


class _Head(torch.autograd.Function):
    """Takes a flag and then the fields of `_Arguments`. Returns the fields of `_Scores` that follow the gradient."""

    @staticmethod
    def forward(
        ctx: Any, needs_gradient: bool, states: Tensor, weight: Tensor, *rest: Any
    ) -> tuple[Tensor | None, ...]:
        """Score the tokens chunk by chunk, so that the logits of all tokens never exist at once."""
        call = _Arguments(states, weight, *rest)
        dtype = states.dtype
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")

        tokens_at_once = max(1, _LOGITS_AT_ONCE // len(weight))
        with torch.autocast("cpu", enabled=False):
            chunks = zip(states.to(dtype).split(tokens_at_once), call.targets.split(tokens_at_once), strict=True)
            by_chunk = [
                _score_chunk(chunk, targets, weight.to(dtype), call.wanted, needs_gradient) for chunk, targets in chunks
            ]
        scores = _concatenate(by_chunk)

        ctx.save_for_backward(scores.gradient, states, weight)
        ctx.rest = rest
        ctx.set_materialize_grads(False)
        statistics = (scores.log_sum_sq_probs, scores.mean_logits, scores.is_top1)
        ctx.mark_non_differentiable(*(statistic for statistic in statistics if statistic is not None))
        return scores.log_probs, scores.entropy, *statistics

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        """Return the states' gradient, by scaling the gradient that the forward pass saved for each token."""
        token_gradients, states, weight = ctx.saved_tensors
        d_states = 0
        if d_log_probs is not None:
            d_states = token_gradients * d_log_probs[:, None]
        if d_entropy is not None:  # only a user's own loss depends on the entropy, so TRL's head may compute it again
            with torch.enable_grad():
                states = states.detach().requires_grad_()
                entropy = TRLS_HEAD.apply(states, weight, *ctx.rest)[1]
            d_states += torch.autograd.grad(entropy, states, d_entropy)[0]
        return None, d_states, None, *[None] * len(ctx.rest)


def _score_chunk(
    states: Tensor, targets: Tensor, weight: Tensor, wanted: tuple[str, ...], needs_gradient: bool
) -> _Scores:
    """Return the log-probability of each target token, the `wanted` statistics, and if needed the gradient."""
    gradient = entropy = log_sum_sq_probs = mean_logits = is_top1 = None
    logits = matmul(states, weight.T)
    target_columns = targets[:, None]
    if "mean_logits" in wanted:
        mean_logits = logits.mean(1, dtype=torch.float32)
    if "is_top1" in wanted:
        is_top1 = logits.argmax(1) == targets
    all_log_probs = logits.log_softmax(1, dtype=torch.float32)
    del logits

    log_probs = all_log_probs.gather(1, target_columns)
    probs = all_log_probs.exp()
    if "entropy" in wanted:
        entropy = -all_log_probs.mul_(probs).sum(1)
    if "log_sum_sq_probs" in wanted:
        log_sum_sq_probs = 2 * probs.norm(dim=1).log()
    if needs_gradient:
        probs.scatter_(1, target_columns, log_probs.expm1())  # now the probabilities minus the one-hot targets
        gradient = -matmul(probs.to(weight.dtype), weight)
    return _Scores(gradient, log_probs[:, 0], entropy, log_sum_sq_probs, mean_logits, is_top1)


def _concatenate(chunks: list[_Scores]) -> _Scores:
    """Join the scores of several chunks of tokens, field by field. A field that was not computed stays None."""
    fields: list[Any] = []
    for pieces in zip(*chunks, strict=True):
        if pieces[0] is None:
            fields.append(None)
        else:
            fields.append(torch.cat(pieces))
    return _Scores(*fields)
