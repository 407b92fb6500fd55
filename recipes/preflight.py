"""What comes before a run has a folder: the checks, the plan and the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from recipes.core.commands.sweep import SweepJob
from recipes.core.composing.trl_settings import check_trl_settings
from recipes.core.config import Config
from recipes.core.errors import Problems, UserError
from recipes.core.folders import folder
from recipes.core.folders.earlier_run import Start, find_start
from recipes.core.folders.identity import RUNS, describe, folder_name
from recipes.core.models.base_model import check_model_name, resolve_model
from recipes.core.models.hub import naming_download
from recipes.core.plugin import Plugin
from recipes.core.plugin_set import load_plugins, missing_plugins, problems_found_by
from recipes.core.ranks.launcher import Launcher
from recipes.core.run import BaseModel, Plan, PreparedData, Recipe, Run
from recipes.data.history import seen_before
from recipes.data.prepare import check_data, prepare_data
from recipes.planning.machine import inspect_machine, torch_problem
from recipes.planning.plan import make_plan, suited_to


def check(
    recipe: Recipe, config: Config, instances: Sequence[Plugin], launcher: Launcher | None, *, has_table: bool
) -> tuple[Start, dict[str, Plugin], Plan]:
    """Everything that can be known at once, without torch or the network. All problems are raised together."""
    problems = Problems()
    problems.add(unmet_needs(config, has_table=has_table))
    start, plugins = _check_command(recipe, config, instances, problems, has_table=has_table)
    with problems.collecting():
        if config.hardware != "auto":
            raise UserError(
                f"hardware={config.hardware} is for recipes.plan. A run takes this machine's, so leave it out."
            )
        machine = inspect_machine()
        plan = make_plan(start.config, machine, launcher)
        problems.add(missing_plugins(start.config, plan, plugins) if plugins else ())
        if plan.placement.gpus and (problem := torch_problem(machine)):
            problems.add([problem])
    for plugin in plugins.values():
        with problems.collecting():
            problems.add(problems_found_by(plugin, start.config))
    problems.raise_if_any()
    return start, plugins, plan


def unmet_needs(config: Config, *, has_table: bool = False) -> list[str]:
    needs = config.unmet_needs(has_table=has_table)
    return [f"this experiment needs {what}. Add {key}=..." for key, what in needs.items()]


def check_without_devices(recipe: Recipe, config: Config) -> tuple[Start, dict[str, Plugin]]:
    """For a command that may run on another machine than the run will."""
    problems = Problems()
    checked = _check_command(recipe, config, (), problems, has_table=False)
    problems.raise_if_any()
    return checked


def prepare(
    recipe: Recipe, start: Start, plugins: Mapping[str, Plugin], plan: Plan, table: Any, job: SweepJob | None
) -> tuple[Run, dict[str, Any]]:
    """The run, and its record for config.yaml. No weights are downloaded yet."""
    config, problems = start.config, Problems()
    with problems.collecting():
        check_trl_settings(recipe.config_class, config, plan.placement.kind)
    with problems.collecting(), naming_download(config):
        model = resolve_model(start.base, start.adapter)
        data = prepare_rows(start, model, plugins, pairs=recipe.takes_pairs, table=table)
        if data.added_token_ids and plan.parallel.value == "zero3":
            raise UserError("parallel=zero3 cannot train added tokens. Use parallel=fsdp, which shards as much.")
        if data.held_out is None and config.trainer_settings.get("eval_strategy", "no") != "no":
            fix = "Set dataset.eval_fraction or dataset.eval_path."
            raise UserError("\n".join([f"train.eval_strategy needs held-out rows. {fix}", *data.warnings]))
    problems.raise_if_any()

    plan = suited_to(model.model_type, config, plan)
    record = describe(config, plan, model, data, plugins)
    fingerprint = record["run"]["fingerprint"]
    default = RUNS / folder_name(recipe.name, _short_name(model.name), data.name, digest=fingerprint)
    wanted = job.folder(fingerprint) if job else Path(config.output_dir or default)

    from recipes.planning.forecast import fit_run  # imports torch

    is_done = not config.fresh and folder.finished_summary(wanted)
    plan = fit_run(
        config, plan, model, data, wanted, may_shard="fsdp" in plugins, refuses=not (config.force or is_done)
    )
    record["parallel"]["name"] = plan.parallel.value
    return Run(recipe, config, plan, model, data, plugins, wanted), record


def prepare_rows(
    start: Start, model: BaseModel, plugins: Mapping[str, Plugin], *, pairs: bool, table: Any = None
) -> PreparedData:
    return prepare_data(start.config, model, plugins, pairs=pairs, table=table, seen=seen_before(start))


def _check_command(
    recipe: Recipe, config: Config, instances: Sequence[Plugin], problems: Problems, *, has_table: bool
) -> tuple[Start, dict[str, Plugin]]:
    start, plugins = Start(config, config.model), {}
    with problems.collecting():
        start = find_start(config)
        check_model_name(start.base.name)
    with problems.collecting():
        check_data(start.config, has_table=has_table)
    with problems.collecting():
        plugins = load_plugins(start.config, instances)
    problems.add(recipe.check(start.config))
    return start, plugins


def _short_name(model: str) -> str:
    path = Path(model)
    return path.parent.name if path.name == folder.MODEL else path.name
