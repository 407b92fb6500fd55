"""Writes summary.json, for a run that has finished or has stopped."""

from __future__ import annotations

import dataclasses
from typing import Any

from recipes.core.errors import DIVERGED
from recipes.core.run import GIB, Outcome, PreparedData, Run
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import SUMMARY, read_log, to_json
from recipes.run_folder.resume import command_to_repeat
from recipes.run_folder.schema import FORMAT_VERSION, Accuracy, RunVerdict, Stored, Worth

_RATE_DIVISOR = 10


@dataclasses.dataclass(frozen=True)
class Conclusion:
    """The fields of `Summary` that come from judging a run after its last step."""

    model_chosen_by: str | None = None
    best_step: int | None = None
    verdict: RunVerdict | None = None
    accuracy: Accuracy | None = None
    baselines: dict[str, Any] = dataclasses.field(default_factory=dict)  # as in `evaluate`'s JSON
    worth: Worth | None = None


def write_finished_summary(run: Run, outcome: Outcome, conclusion: Conclusion) -> None:
    _write(run, _summary_fields(run, "finished", outcome, conclusion))


def write_stopped_summary(run: Run, error: str | None) -> None:
    """Write the summary of a run that failed with `error`, or that was interrupted if `error` is None."""
    last_step = max((entry["step"] for entry in read_log(run.folder)), default=0)
    status = "interrupted" if error is None else "failed"

    verdict = None
    if error and DIVERGED in error:
        text = "Diverged: the loss or the weights are no longer finite."
        verdict = RunVerdict(kind="diverged", text=text, failed=True, next=command_with_a_lower_rate(run), notes=[])

    fields = _summary_fields(run, status, Outcome(last_step), Conclusion(verdict=verdict))
    if error:
        fields["error"] = error
    _write(run, fields)


def data_counts(data: PreparedData) -> dict[str, Any]:
    """Return the `data` section of summary.json."""
    counts = dataclasses.asdict(data.audit)
    counts["train_rows"] = len(data.train)
    counts["held_out_rows"] = 0 if data.held_out is None else len(data.held_out)
    return counts


def command_with_a_lower_rate(run: Run) -> str:
    """Return the command that repeats a run at a tenth of its learning rate, or at the default if that is lower."""
    rate = min(run.config.learning_rate / _RATE_DIVISOR, run.config.auto_learning_rate)
    return command_to_repeat(run, f"train.learning_rate={rate:.3g}")


def _summary_fields(run: Run, status: str, outcome: Outcome, conclusion: Conclusion) -> dict[str, Any]:
    """Return the content of summary.json, in the order in which it is written."""
    measured = dataclasses.asdict(outcome)
    measured["ranks"] = list(measured["ranks"])

    return {
        "format_version": FORMAT_VERSION,
        "recipe": run.recipe.name,
        "output_dir": str(run.folder.resolve()),
        "status": status,
        "parallel": run.plan.parallel.value,
        "world_size": run.plan.placement.world_size,
        "context": run.plan.context,
        "replicas": run.plan.replicas,
        "predicted_peak_memory_gib": _predicted_peak_gib(run),
        **measured,
        "model_chosen_by": conclusion.model_chosen_by,
        "best_step": conclusion.best_step,
        "verdict": _as_json(conclusion.verdict),
        "accuracy": _as_json(conclusion.accuracy),
        "baselines": conclusion.baselines,
        "worth": _as_json(conclusion.worth),
        "data": data_counts(run.data),
    }


def _as_json(part: Stored | None) -> dict[str, Any] | None:
    if part is None:
        return None
    return part.model_dump(exclude_unset=True)


def _write(run: Run, fields: dict[str, Any]) -> None:
    write_whole(run.folder / SUMMARY, to_json(fields, indent=2) + "\n")


def _predicted_peak_gib(run: Run) -> float | None:
    """Return the plan's figure for what `peak_memory_gib` measures: a GPU's tensors, or on a CPU the whole process."""
    memory = run.plan.memory.value
    if memory is None:
        return None
    if run.plan.placement.kind == "cuda":
        return round(memory.tensors / GIB, 3)
    return round(memory.total / GIB, 3)
