"""Chooses an export's precision: the run's own, unless rounding to it would lose a part of what was learnt."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from recipes.core.config import Precision
from recipes.core.errors import UserError
from recipes.export.lazy import LazyModel
from recipes.export.merge import Rounding, merged_part, sample_of
from recipes.models.storage import Storage, dtype_of
from recipes.planning.precision import overflows_fp16
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress

_ENOUGH = 0.95  # of the update. That leaves room for the layers that are not looked at
_LAYERS = 3
_PRECISIONS: tuple[Precision, ...] = ("bf16", "fp16", "fp32")


@dataclass(frozen=True)
class ExportPrecision:
    value: Precision
    reason: str | None = None  # why it is not the run's
    share_kept: float | None = None  # of the update, in the layers that were looked at


def export_precision(run: FinishedRun, asked: Precision | None, storage: Storage | None) -> ExportPrecision:
    """Unless one is `asked` for, the first that keeps the update, from the run's own up to fp32."""
    usual: Precision = asked or ("bf16" if run.precision == "fp8" else run.precision)
    if usual == "fp32" or (asked and run.adapter.enabled):  # the merge itself measures an adapter's
        return ExportPrecision(usual)
    try:
        shares = _shares_kept(run, storage)
    except UserError:
        if run.adapter.enabled:
            raise
        if asked:
            return ExportPrecision(asked)
        return ExportPrecision("fp32", f"the base model is not at hand to show that {usual} would keep the update")
    usual_share = shares[usual]
    if asked or usual_share is None or usual_share >= _ENOUGH:
        return ExportPrecision(usual, share_kept=usual_share)
    reason = f"{usual} would keep only {usual_share:.0%} of what the run changed"
    if (shares["fp16"] or 0) >= _ENOUGH and not overflows_fp16(run.tuned_model.model_type):
        return ExportPrecision("fp16", reason, shares["fp16"])
    return ExportPrecision("fp32", reason, shares["fp32"])


def _shares_kept(run: FinishedRun, storage: Storage | None) -> dict[Precision, float | None]:
    report_progress("choosing the precision")
    roundings = {precision: Rounding(dtype_of(precision)) for precision in _PRECISIONS}
    updates = _adapters_updates(run, storage) if run.adapter.enabled else _updates_of_all_weights(run)
    for before, after in updates:
        for rounding in roundings.values():
            rounding.note(before, after)
    return {precision: rounding.share_kept for precision, rounding in roundings.items()}


def _adapters_updates(run: FinishedRun, storage: Storage | None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Samples of some weights, before and after the merge."""
    lazy = LazyModel(run.tuned_model, run.tokens(), trusted=run.model.trust_remote_code, storage=storage)
    for part in _some_layers([part for part in lazy.parts if lazy.is_adapted(part)]):
        before, merged = merged_part(lazy, part, torch.float32)
        yield from ((before[name], sample_of(merged[name])) for name in before)


def _updates_of_all_weights(run: FinishedRun) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Samples of some weights, in the model that the run began from and in its result."""
    began_as, tokens, trusted = run.starting_model(), run.tokens(), run.model.trust_remote_code
    first = LazyModel(began_as, tokens, trusted=trusted)
    last = LazyModel(run.tuned_model, tokens, trusted=trusted, began_as=began_as if run.step else None)
    for part in _some_layers([part for part in last.parts if part in first.parts]):
        with first.loaded(part):
            before = {name: sample_of(first.weights[name]) for name in first.parts[part]}
        with last.loaded(part):
            after = {name: sample_of(last.weights[name]) for name in before}
        yield from ((before[name], after[name]) for name in before)


def _some_layers(parts: list[str]) -> list[str]:
    """From all over the model."""
    layers = [part for part in parts if part.rpartition(".")[2].isdecimal()] or parts
    places = {(2 * at + 1) * len(layers) // (2 * _LAYERS) for at in range(_LAYERS)}
    return [layer for at, layer in enumerate(layers) if at in places]
