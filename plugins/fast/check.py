"""Compares the fast path with the plain one at start-up, with the run's own model, device and precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from plugins.fast.context import ContextGroup
from plugins.fast.parts import NEEDS, DoesNotApply, Part, Parts
from plugins.fast.probe import Probe, Readings
from plugins.precision import compute_dtype
from recipes.compat.models import causal_model
from recipes.core.errors import first_line, is_lack_of_memory
from recipes.core.run import Run
from recipes.core.trainer import RankState
from recipes.distributed.group import from_all_ranks
from recipes.models.mixers import mixers_of

_EXACT = 2e-3  # the relative error that any reading may have
_MARGIN = 3  # times what the plain path's own reading moves when its inputs are rounded otherwise
_LEAK = 0.04  # of a changed row's own move, where rounding alone moves its neighbours


class SelfCheck:
    """Finds the parts whose results differ from the plain path's by no more than rounding explains.

    How much rounding explains is measured too: the plain path is read again with each layer's input nudged by about
    one rounding error.
    """

    def __init__(self, rank: RankState, on: Parts, context: ContextGroup | None = None) -> None:
        self._on = on
        self._probe = Probe(rank, on, context)
        self._has_mixers = bool(mixers_of(causal_model(rank.model)))
        self._rounding = _relative_rounding(rank.run)
        self._plain: dict[float, Readings] = {}  # by the size of the nudge

    def turn_on(self, wanted: Sequence[Part]) -> dict[Part, str]:
        """Turn on the wanted parts that agree with the plain path on every rank, and return each other one's fault."""
        with self._probe.prepared():
            trouble = _trouble_on_any_rank(lambda: self._read_plain(set(wanted)))
            if trouble:
                return dict.fromkeys(wanted, f"this model cannot be checked ({trouble})")

            # Usually all parts pass together. FP8 is tried after them, since its wide tolerance would hide a fault.
            passed = set(wanted) - {Part.FP8}
            if self._fault(passed):
                passed = set()
            faults = {}
            for part in wanted:
                if part in passed:
                    continue
                if part in NEEDS and NEEDS[part] not in passed:
                    faults[part] = f"it needs {NEEDS[part]}"
                    continue
                fault = self._fault(passed | {part})
                if fault:
                    faults[part] = fault
                else:
                    passed.add(part)
        self._on.clear()
        self._on.update(passed)
        return faults

    def _nudge(self, parts: Parts) -> float:
        """Return the relative rounding error of one layer's input when these parts are on."""
        if Part.FP8 in parts:
            return torch.finfo(torch.float8_e4m3fn).eps / 4
        return self._rounding

    def _read_plain(self, parts: Parts) -> None:
        """Take the plain path's readings: exact, and with each nudge that a check of these parts needs."""
        for nudge in sorted({0.0, self._rounding, self._nudge(parts)}):
            self._plain[nudge] = self._probe.read(set(), nudge)

    def _fault(self, parts: Parts) -> str | None:
        """Return what goes wrong on any rank with these parts on together, or None."""
        return _trouble_on_any_rank(lambda: self._compare(parts))

    def _compare(self, parts: Parts) -> None:
        """Raise `DoesNotApply` if joined rows see each other with these parts on, or if a reading is too far off."""
        readings = self._probe.read(parts)
        may_leak = Part.ATTENTION not in parts or self._has_mixers
        if Part.PADDING_FREE in parts and may_leak and self._leaks(parts):
            raise DoesNotApply("the model lets joined rows see each other")
        nudged = self._plain[self._nudge(parts)]
        for name, exact in self._plain[0.0].items():
            _compare_reading(name, exact, nudged[name], readings[name])

    def _leaks(self, parts: Parts) -> bool:
        """Return whether a change in one of the joined rows moves the others by more than rounding does.

        This is checked apart, since a recurrent layer may pass on too little to show in the other readings.
        """
        bound = _LEAK if self._rounding else _EXACT / 3
        return self._probe.leak(parts) > bound


def _relative_rounding(run: Run) -> float:
    """Return the largest relative error of rounding a number in the run's precision, which counts as 0 in fp32."""
    # Outliers in int8, and experts that share a matmul, let rows touch each other's last digits in any case.
    is_rough = run.plan.quantizer.batch_dependence or run.model.has_router
    dtype = torch.bfloat16 if is_rough else compute_dtype(run)
    if dtype == torch.float32:
        return 0.0
    return torch.finfo(dtype).eps / 2


def _compare_reading(name: str, exact: list[Tensor], nudged: list[Tensor], fast: list[Tensor]) -> None:
    """Raise `DoesNotApply` if the fast path's tensors are much further from the exact ones than the nudged ones are."""
    assert len(exact) == len(nudged) == len(fast)
    # Where the plain path overflows, as it may in fp16, there is nothing to compare with.
    finite = [index for index in range(len(exact)) if exact[index].isfinite().all() and nudged[index].isfinite().all()]
    if not finite:
        return
    expected = [exact[index] for index in finite]
    error = _relative_error([fast[index] for index in finite], expected)
    bound = max(_EXACT, _MARGIN * _relative_error([nudged[index] for index in finite], expected))
    if not error <= bound:  # also if it is NaN
        raise DoesNotApply(f"against the plain path, {name} differ by {error:.1%}, where rounding explains {bound:.1%}")


def _trouble_on_any_rank(attempt: Callable[[], None]) -> str | None:
    """Call `attempt` on every rank, and return in words the first error that any rank meets, or None."""
    own = None
    try:
        attempt()
    except DoesNotApply as reason:
        own = str(reason)
    except Exception as error:  # whatever a model or a kernel raises, the plain path remains
        if is_lack_of_memory(error):  # which is no part's fault
            raise
        own = first_line(error).rstrip(".")
        if type(error) is not ValueError:  # by which transformers says that a layer needs a kernel library for this
            own = f"{type(error).__name__}: {own}"

    for trouble in from_all_ranks(own):
        if trouble:
            return trouble
    return None


def _relative_error(tensors: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the root mean square of each tensor's distance from the expected one, relative to that one's norm."""
    distances = torch.stack([(found - wanted).norm() for found, wanted in zip(tensors, expected, strict=True)])
    norms = torch.stack([wanted.norm() for wanted in expected])
    # Some gradients are zero but for rounding, such as that of a key's bias.
    norms = norms.clamp(min=1e-3 * norms.max() + 1e-30)
    return (distances / norms).square().mean().sqrt().item()
