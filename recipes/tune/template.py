"""Makes each trial's run from one prepared run, so that all trials share its rows and none reads the data again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipes.core.config import EPOCHS, Config
from recipes.core.errors import UserError
from recipes.core.run import Run
from recipes.methods.components import frozen_model_bytes
from recipes.models.loading import model_config
from recipes.planning.forecast import Forecast
from recipes.planning.planner import Planner
from recipes.planning.workload import real_workload
from recipes.run_folder.identity import make_record
from recipes.run_folder.schema import RunRecord
from recipes.tune.devices import Devices
from recipes.tune.space import STEPS


@dataclass(frozen=True)
class TrialTemplate:
    """A prepared run with its record, and the planner that knows the machine as it was before any trial began."""

    run: Run
    record: RunRecord
    planner: Planner

    def config_of(self, values: Mapping[str, float]) -> Config:
        """Return the config of the trial with these values of the searched keys."""
        config = self.run.config
        changes: dict[str, Any] = {
            **values,
            "precision": self.run.plan.precision.value,  # on another kind of GPU, `auto` might choose another
            "arguments": (*config.arguments, *(f"{key}={value}" for key, value in values.items())),
            "reasons": {},
            "fresh": False,
            "keep_optimizer": False,
        }
        if EPOCHS in values:
            changes[STEPS] = -1
        if self._ends_with_last_weights:
            changes.update(final_weights="last", curve_points=0)
        return config.with_values(changes)

    def settings_to_repeat(self, settings: Mapping[str, str]) -> dict[str, str]:
        """Return a trial's typed settings with the others that an ordinary run needs to train as that trial did."""
        repeated = dict(settings)
        if EPOCHS in settings and self.run.config.train.max_steps > 0:
            repeated[STEPS] = "-1"
        if self._ends_with_last_weights:
            repeated["final_weights"] = "last"
        return repeated

    def steps_of(self, values: Mapping[str, float]) -> int:
        return self.config_of(values).steps(len(self.run.data.train))

    def run_of(self, values: Mapping[str, float], devices: Devices, folder: Path) -> tuple[Run, RunRecord]:
        """Return a trial's run and its record, or raise `UserError` if the trial does not fit these devices."""
        config = self.config_of(values).with_values({"devices": devices})
        forecast = self._forecast(config)
        if not config.force:
            forecast.refuse_if_short(folder)

        data = replace(self.run.data, drift_rows=())  # drift ranks no trial, and takes a good part of a short one
        run = replace(self.run, config=config, plan=forecast.plan, data=data, folder=folder)
        record = make_record(run.recipe, config, run.plan, run.model, data, run.plugins, run.components)
        return run, record.with_run_fields(derived=self.record.run.derived, has_images=self.record.run.has_images)

    def fits_on(self, values: Mapping[str, float], gpus: list[int]) -> bool:
        """Return whether these GPUs can train the trial with these values."""
        try:
            forecast = self._forecast(self.config_of(values).with_values({"devices": gpus}))
        except UserError:  # the layout that the user names needs another number of GPUs
            return False
        memory = forecast.plan.memory.value
        return memory is not None and memory.total <= forecast.capacity

    @property
    def _ends_with_last_weights(self) -> bool:
        """Whether a trial is judged at its last step. The length is searched, so it is unless the user says not."""
        return "final_weights" not in self.run.config.given

    def _forecast(self, config: Config) -> Forecast:
        run = self.run
        workload = real_workload(config, run.recipe.rows, run.model, run.data)
        workload = replace(workload, frozen_model_bytes=frozen_model_bytes(config, run.components))
        shape = model_config(run.model, config.model.trust_remote_code)
        return replace(self.planner, config=config).plan(shape, workload)
