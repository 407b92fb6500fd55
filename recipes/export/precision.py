"""Chooses an export's precision: the run's own, unless rounding to it would lose a part of what was learnt."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from recipes.core.config import Precision
from recipes.core.errors import UserError
from recipes.export.lazy import LazyModel
from recipes.export.merge import RoundingTally, merge_part, sample_of
from recipes.models.storage import Storage, dtype_of
from recipes.planning.precision import family_that_overflows_fp16
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress

_MIN_SHARE_KEPT = 0.95  # of the update. It is high, to leave a margin for the layers that are not sampled
_SAMPLED_LAYERS = 3
_PRECISIONS: tuple[Precision, ...] = ("bf16", "fp16", "fp32")


@dataclass(frozen=True)
class ExportPrecision:
    """The precision that an export is written in."""

    value: Precision
    reason: str | None = None  # why it is not the run's precision
    share_kept: float | None = None  # of the update, in the layers that were sampled


def export_precision(run: FinishedRun, requested: Precision | None, storage: Storage | None) -> ExportPrecision:
    """Return the `requested` precision, or else the first that keeps the run's update: the run's own, fp16 or fp32."""
    preferred: Precision
    if requested:
        preferred = requested
    elif run.precision == "fp8":
        preferred = "bf16"
    else:
        preferred = run.precision
    if preferred == "fp32":
        return ExportPrecision(preferred)
    if requested and run.adapter.enabled:  # the merge itself measures how much of an adapter's update is kept
        return ExportPrecision(preferred)

    try:
        shares = _shares_kept(run, storage)
    except UserError:  # a run that trained all weights can be exported without its base model
        if run.adapter.enabled:
            raise
        if requested:
            return ExportPrecision(requested)
        return ExportPrecision("fp32", f"the base model is not at hand to show that {preferred} would keep the update")

    share = shares[preferred]
    if requested or share is None or share >= _MIN_SHARE_KEPT:
        return ExportPrecision(preferred, share_kept=share)
    reason = f"{preferred} would keep only {share:.0%} of what the run changed"
    if (shares["fp16"] or 0) >= _MIN_SHARE_KEPT and not family_that_overflows_fp16(run.tuned_model.model_type):
        return ExportPrecision("fp16", reason, shares["fp16"])
    return ExportPrecision("fp32", reason, shares["fp32"])


def _shares_kept(run: FinishedRun, storage: Storage | None) -> dict[Precision, float | None]:
    """Return, for each precision, the share of the run's update that survives rounding, measured on a few layers."""
    report_progress("choosing the precision")
    samples = _adapter_samples(run, storage) if run.adapter.enabled else _full_training_samples(run)
    tallies = {precision: RoundingTally(dtype_of(precision)) for precision in _PRECISIONS}
    for before, after in samples:
        for tally in tallies.values():
            tally.add(before, after)
    return {precision: tally.share_kept for precision, tally in tallies.items()}


def _adapter_samples(run: FinishedRun, storage: Storage | None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield a sample of each weight of a few layers, before and after the adapter is merged into it."""
    lazy = LazyModel(run.tuned_model, run.tokens(), trusted=run.model.trust_remote_code, storage=storage)
    adapted_parts = [part for part in lazy.parts if lazy.is_adapted(part)]
    for part in _evenly_spaced_layers(adapted_parts):
        merged = merge_part(lazy, part, torch.float32)
        for name, before in merged.samples_before.items():
            yield before, sample_of(merged.weights[name])


def _full_training_samples(run: FinishedRun) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield a sample of each weight of a few layers, from the model that the run began with and from its result."""
    starting_model = run.starting_model()
    tokens = run.tokens()
    trusted = run.model.trust_remote_code
    initial = LazyModel(starting_model, tokens, trusted=trusted)
    if run.step:
        tuned = LazyModel(run.tuned_model, tokens, trusted=trusted, starting_model=starting_model)
    else:
        tuned = LazyModel(run.tuned_model, tokens, trusted=trusted)

    common_parts = [part for part in tuned.parts if part in initial.parts]
    for part in _evenly_spaced_layers(common_parts):
        names = initial.parts[part]
        with initial.loaded(part):
            before = {name: sample_of(initial.weights[name]) for name in names}
        with tuned.loaded(part):
            after = {name: sample_of(tuned.weights[name]) for name in names}
        for name in names:
            yield before[name], after[name]


def _evenly_spaced_layers(parts: list[str]) -> list[str]:
    """Return a few of the numbered layers among `parts`, spread over the model. Without any, choose among all parts."""
    layers = [part for part in parts if part.rpartition(".")[2].isdecimal()]
    if not layers:
        layers = parts
    # Cut the layers into equal stretches, and take the middle layer of each.
    chosen = {(2 * stretch + 1) * len(layers) // (2 * _SAMPLED_LAYERS) for stretch in range(_SAMPLED_LAYERS)}
    return [layer for index, layer in enumerate(layers) if index in chosen]
