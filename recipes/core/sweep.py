"""A sweep: one folder with a run folder per job, and jobs that fail without stopping the rest."""

from __future__ import annotations

import json
import math
import shutil
import traceback
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from recipes.core.durable import write_whole
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError
from recipes.core.folder import is_run_folder, to_json
from recipes.core.identity import RUNS, digest_of, folder_name
from recipes.core.overrides import is_sweep, key_of, quote, value_of
from recipes.core.run import Summary
from recipes.core.terminal import console, plain, say, show_error

_HYDRA_RECORD = "multirun.yaml"


@dataclass(frozen=True)
class SweepJob:
    sweep_folder: Path
    # The swept keys with this job's values.
    settings: dict[str, str]

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items()) or "the only job"

    def folder(self, fingerprint: str) -> Path:
        words = [f"{key.rpartition('.')[2]} {Path(value).name}" for key, value in self.settings.items()]
        # The settings count too: jobs that differ only in layout have one fingerprint, yet each must run.
        return self.sweep_folder / folder_name(*(words or ["job"]), digest=digest_of([fingerprint, self.settings]))


class Sweep:
    def __init__(self, recipe: str, overrides: Sequence[str]) -> None:
        named = [override for override in overrides if key_of(override) in ("output_dir", "hydra.sweep.dir")]
        if any(map(is_sweep, named)):
            raise UserError("output_dir is the folder of the whole sweep, so it takes one value.")
        # The swept values do not count, so a sweep that is widened finds the jobs that it has finished.
        fixed = sorted(key_of(override) if is_sweep(override) else override for override in overrides)
        default = RUNS / folder_name(recipe, "sweep", digest=digest_of(fixed))
        folder = value_of(named[-1]) if named else "None"
        self._wanted = default if folder == "None" else Path(folder).expanduser()
        if self._wanted.is_file() or is_run_folder(self._wanted):
            raise UserError(f"{self._wanted} is not a sweep's folder. Name another output_dir=.")
        self.overrides = [*overrides, f"hydra.sweep.dir={quote(str(self._wanted))}"]
        self._swept = [key_of(override) for override in overrides if is_sweep(override)]
        self._made = [path for path in (self._wanted, *self._wanted.parents) if not path.exists()]
        # A cluster runs the jobs in other processes, so each leaves its outcome in a file.
        self._outcomes = self._wanted.resolve() / f".outcomes-{uuid.uuid4().hex[:8]}"

    def __enter__(self) -> Sweep:
        return self

    def __exit__(self, *_: object) -> None:
        """Leave nothing behind if no job came as far as a run folder."""
        shutil.rmtree(self._outcomes, ignore_errors=True)
        if self._made and self._wanted.is_dir() and not any(path.is_dir() for path in self._wanted.iterdir()):
            (self._wanted / _HYDRA_RECORD).unlink(missing_ok=True)
            for path in self._made:
                with suppress(OSError):
                    path.rmdir()

    def run_job(self, execute: Callable[[SweepJob], Summary | None]) -> float:
        """Run Hydra's current job. Returns its held-out loss, or NaN if there is none."""
        hydra = HydraConfig.get()
        swept = {*self._swept, *map(key_of, hydra.sweeper.get("params") or ())}
        settings = {key_of(item): value_of(item) for item in hydra.overrides.task if key_of(item) in swept}
        job = SweepJob(Path(hydra.sweep.dir), settings)
        console.rule(plain(f"job {hydra.job.num + 1}: {job}"))
        self._note(hydra.job.num, job, RunError("it was ended before it could report. See the launcher's logs."))
        try:
            summary = execute(job) or {}
        except Interrupted:
            raise KeyboardInterrupt from None  # of the whole sweep, which Hydra would go on with after an error
        except Exception as error:
            if not isinstance(error, TunewrightError):
                traceback.print_exc()
                error = RunError(f"{type(error).__name__}: {error}")
            show_error(error)
            self._note(hydra.job.num, job, error)
            return math.nan
        self._note(hydra.job.num, job, summary)
        return _held_out_loss(summary)

    def conclude(self) -> int:
        """List the jobs, the failed ones last, and return the exit code."""
        outcomes = [json.loads(file.read_text(encoding="utf-8")) for file in sorted(self._outcomes.glob("*.json"))]
        failures = [outcome for outcome in outcomes if "error" in outcome]
        if outcomes:
            console.rule(f"{len(outcomes) - len(failures)} of {len(outcomes)} jobs finished")
        for outcome in outcomes:
            if summary := outcome.get("summary"):
                loss = _held_out_loss(summary)
                say(
                    f"{outcome['job']}: "
                    + ("" if math.isnan(loss) else f"held-out loss {loss:.4f}, ")
                    + summary["output_dir"]
                )
        for outcome in failures:
            show_error(f"{outcome['job']} failed: {outcome['error']}")
        return min((outcome["exit_code"] for outcome in failures), default=0)

    def _note(self, number: int, job: SweepJob, outcome: Summary | TunewrightError) -> None:
        facts = (
            {"summary": outcome}
            if isinstance(outcome, dict)
            else {"error": str(outcome), "exit_code": outcome.exit_code}
        )
        self._outcomes.mkdir(parents=True, exist_ok=True)
        write_whole(self._outcomes / f"{number:06}.json", to_json({"job": str(job), **facts}))


def _held_out_loss(summary: Summary) -> float:
    loss = (summary.get("eval_after") or {}).get("loss")
    return math.nan if loss is None else loss
