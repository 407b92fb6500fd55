"""Compares the fast path with the plain one at start-up, with the run's own model, device and precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from plugins.fast.parts import NEEDS, DoesNotApply, Part, Parts
from plugins.fast.probe import Probe, Readings
from plugins.precision import compute_dtype
from recipes.core.errors import first_line, is_lack_of_memory
from recipes.core.ranks.group import from_all_ranks
from recipes.core.run import Run

_EXACT = 2e-3  # the relative error that any reading may have
_MARGIN = 3  # times what the plain path's own reading moves when its inputs are rounded otherwise
_LEAK = 0.04  # of a changed row's own move, where rounding alone moves its neighbours


class SelfCheck:
    def __init__(self, trainer: Any, run: Run, on: Parts) -> None:
        self._on, self._probe = on, Probe(trainer, run, on)
        # Outliers in int8, and experts that share a matmul, let rows touch each other's last digits in any case.
        is_rough = run.plan.quantization.value == "int8" or run.model.has_router
        dtype = torch.bfloat16 if is_rough else compute_dtype(run)
        self._rounding = 0.0 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
        self._plain: dict[float, Readings] = {}  # by the size of the nudge

    def turn_on(self, wanted: Sequence[Part]) -> dict[Part, str]:
        """As many of these parts as agree with the plain path on every rank. Returns what is wrong with the others."""
        with self._probe.prepared():
            for nudge in sorted({0.0, self._nudge(set()), self._nudge(set(wanted))}):
                self._plain[nudge] = self._probe.read(set(), nudge)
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
        return torch.finfo(torch.float8_e4m3fn).eps / 2 if Part.FP8 in parts else self._rounding

    def _fault(self, parts: Parts) -> str | None:
        try:
            fault = self._difference(parts)
            if Part.FLAT in parts and Part.ATTENTION not in parts and self._leaks(parts):
                fault = "the model lets joined rows see each other"
        except DoesNotApply as reason:
            fault = str(reason)
        except Exception as error:  # whatever a model or a kernel raises, the plain path remains
            if is_lack_of_memory(error):  # which is no part's fault
                raise
            fault = f"{type(error).__name__}: {first_line(error)}"
        return next(filter(None, from_all_ranks(fault)), None)

    def _difference(self, parts: Parts) -> str | None:
        plain = self._plain[0.0]
        noise = _errors(self._plain[self._nudge(parts)], plain)
        for name, error in _errors(self._probe.read(parts), plain).items():
            if not error <= (bound := max(_EXACT, _MARGIN * noise[name])):
                return f"against the plain path, {name} differ by {error:.1%}, where rounding explains {bound:.1%}"
        return None

    def _leaks(self, parts: Parts) -> bool:
        """A recurrent layer may pass on too little to stand out from the differences between two paths."""
        return self._probe.leak(parts) > (_LEAK if self._rounding else _EXACT / 3)


def _errors(readings: Readings, plain: Readings) -> dict[str, float]:
    """For each kind of reading, the root mean square of its tensors' relative errors."""
    errors = {}
    for name, expected in plain.items():
        # Where the plain path overflows, as fp16's gradients may, there is nothing to compare with.
        pairs = [
            (ours, theirs) for ours, theirs in zip(readings[name], expected, strict=True) if theirs.isfinite().all()
        ]
        if pairs:
            misses, sizes = torch.tensor([[(ours - theirs).norm(), theirs.norm()] for ours, theirs in pairs]).T
            # Some gradients are zero but for rounding, such as that of a key's bias.
            errors[name] = (misses / sizes.clamp(min=1e-3 * sizes.max() + 1e-30)).square().mean().sqrt().item()
    return errors
