"""Compares the fast path with the plain one at start-up, with the run's own model, device and precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plugins.fast.context import Context
from plugins.fast.parts import NEEDS, DoesNotApply, Part, Parts
from plugins.fast.probe import Probe, Readings
from plugins.precision import compute_dtype
from recipes.compat.models import causal_model
from recipes.core.errors import first_line, is_lack_of_memory
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.models.mixers import mixers_of

_EXACT = 2e-3  # the relative error that any reading may have
_MARGIN = 3  # times what the plain path's own reading moves when its inputs are rounded otherwise
_LEAK = 0.04  # of a changed row's own move, where rounding alone moves its neighbours


class SelfCheck:
    def __init__(self, trainer: Any, run: Run, on: Parts, context: Context | None = None) -> None:
        self._on, self._probe = on, Probe(trainer, run, on, context)
        self._has_mixers = bool(mixers_of(causal_model(trainer.model)))
        # Outliers in int8, and experts that share a matmul, let rows touch each other's last digits in any case.
        is_rough = run.plan.quantizer.batch_dependence or run.model.has_router
        dtype = torch.bfloat16 if is_rough else compute_dtype(run)
        self._rounding = 0.0 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
        self._plain: dict[float, Readings] = {}  # by the size of the nudge

    def turn_on(self, wanted: Sequence[Part]) -> dict[Part, str]:
        """As many of these parts as agree with the plain path on every rank. Returns what is wrong with the others."""
        with self._probe.prepared():
            if trouble := _trouble_on_any_rank(lambda: self._read_plain(set(wanted))):
                return dict.fromkeys(wanted, f"this model cannot be checked ({trouble})")
            passed, faults = set(wanted) - {Part.FP8}, {}  # whose wide tolerance would hide the others' faults
            if self._fault(passed):
                passed = set()
            for part in (part for part in wanted if part not in passed):
                if part in NEEDS and NEEDS[part] not in passed:
                    faults[part] = f"it needs {NEEDS[part]}"
                elif fault := self._fault(passed | {part}):
                    faults[part] = fault
                else:
                    passed.add(part)
        self._on.clear()
        self._on.update(passed)
        return faults

    def _nudge(self, parts: Parts) -> float:
        return torch.finfo(torch.float8_e4m3fn).eps / 4 if Part.FP8 in parts else self._rounding

    def _read_plain(self, parts: Parts) -> None:
        for nudge in sorted({0.0, self._nudge(set()), self._nudge(parts)}):
            self._plain[nudge] = self._probe.read(set(), nudge)

    def _fault(self, parts: Parts) -> str | None:
        return _trouble_on_any_rank(lambda: self._compare(parts))

    def _compare(self, parts: Parts) -> None:
        readings = self._probe.read(parts)
        may_leak = Part.ATTENTION not in parts or self._has_mixers
        if Part.PADDING_FREE in parts and may_leak and self._leaks(parts):
            raise DoesNotApply("the model lets joined rows see each other")
        for name, plain in self._plain[0.0].items():
            each = zip(plain, self._plain[self._nudge(parts)][name], readings[name], strict=True)
            # Where the plain path overflows, as it may in fp16, there is nothing to compare with.
            if known := [three for three in each if all(tensor.isfinite().all() for tensor in three[:2])]:
                expected, nudged, ours = zip(*known, strict=True)
                error, bound = _error(ours, expected), max(_EXACT, _MARGIN * _error(nudged, expected))
                if not error <= bound:
                    raise DoesNotApply(
                        f"against the plain path, {name} differ by {error:.1%}, where rounding explains {bound:.1%}"
                    )

    def _leaks(self, parts: Parts) -> bool:
        """A recurrent layer may pass on too little to stand out from the differences between two paths."""
        return self._probe.leak(parts) > (_LEAK if self._rounding else _EXACT / 3)


def _trouble_on_any_rank(attempt: Callable[[], None]) -> str | None:
    trouble = None
    try:
        attempt()
    except DoesNotApply as reason:
        trouble = str(reason)
    except Exception as error:  # whatever a model or a kernel raises, the plain path remains
        if is_lack_of_memory(error):  # which is no part's fault
            raise
        is_refusal = type(error) is ValueError  # as transformers says that a layer needs a kernel library for this
        trouble = f"{type(error).__name__}: " * (not is_refusal) + first_line(error).rstrip(".")
    return next(filter(None, from_all_ranks(trouble)), None)


def _error(tensors: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The root mean square of their relative errors."""
    pairs = zip(tensors, expected, strict=True)
    misses, sizes = torch.tensor([[(ours - theirs).norm(), theirs.norm()] for ours, theirs in pairs]).T
    # Some gradients are zero but for rounding, such as that of a key's bias.
    return (misses / sizes.clamp(min=1e-3 * sizes.max() + 1e-30)).square().mean().sqrt().item()
