"""A frozen head on a CPU, in two matmuls rather than the three of TRL's, and by the CPU's fastest.

A token's log-probability depends on that token's state alone. So the direction of its gradient is known while the
probabilities are at hand, and the backward pass has only to scale it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from plugins.fast.matmul import matmul
from recipes.compat.patching import TRLS_HEAD

_LOGITS_AT_ONCE = 1 << 24


def cpu_head(*arguments: Any) -> Any:
    match arguments:
        case states, weight, None, _, 1.0, _, None, 1.0, _, None, None if states.is_cpu and not weight.requires_grad:
            return *_Head.apply(torch.is_grad_enabled() and states.requires_grad, *arguments), None
        case _:  # a bias, or logits that are scaled or capped
            return TRLS_HEAD.apply(*arguments)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, goes_back: bool, states: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        _, targets, *_, wanted, _, _ = rest
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else states.dtype
        count = max(1, _LOGITS_AT_ONCE // len(weight))
        with torch.autocast("cpu", enabled=False):
            chunks = zip(states.to(dtype).split(count), targets.split(count), strict=True)
            each = [_scored(*chunk, weight.to(dtype), wanted, goes_back) for chunk in chunks]
        directions, *results = (None if one[0] is None else torch.cat(one) for one in zip(*each, strict=True))
        ctx.save_for_backward(directions, states, weight)
        ctx.rest = rest
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(one for one in results[2:] if one is not None))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        directions, states, weight = ctx.saved_tensors
        gradient = 0 if d_log_probs is None else directions * d_log_probs[:, None]
        if d_entropy is not None:  # only a user's own loss has it
            with torch.enable_grad():
                entropy = TRLS_HEAD.apply(states := states.detach().requires_grad_(), weight, *ctx.rest)[1]
            gradient += torch.autograd.grad(entropy, states, d_entropy)[0]
        return None, gradient, None, *[None] * len(ctx.rest)


def _scored(
    states: Tensor, targets: Tensor, weight: Tensor, wanted: tuple[str, ...], goes_back: bool
) -> tuple[Tensor | None, ...]:
    """The gradients' directions, and then TRL's results in its order."""
    logits, at = matmul(states, weight.T), targets[:, None]
    mean = logits.mean(1, dtype=torch.float32) if "mean_logits" in wanted else None
    is_top1 = logits.argmax(1) == targets if "is_top1" in wanted else None
    logs = logits.log_softmax(1, dtype=torch.float32)
    del logits
    log_probs, shares = logs.gather(1, at), logs.exp()
    entropy = -logs.mul_(shares).sum(1) if "entropy" in wanted else None
    squares = 2 * shares.norm(dim=1).log() if "log_sum_sq_probs" in wanted else None
    directions = -matmul(shares.scatter_(1, at, log_probs.expm1()).to(weight.dtype), weight) if goes_back else None
    return directions, log_probs[:, 0], entropy, squares, mean, is_top1
