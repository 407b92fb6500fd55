"""What comes before a run has a folder: the checks, the plan and the data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes.cli.sweep import SweepJob
from recipes.compat.checks import are_tested, check_libraries
from recipes.config.overrides import key_of, value_of
from recipes.config.plugins import load_plugins, missing_plugins, problems_found_by, provided
from recipes.config.trl_settings import check_trl_settings, wrong_choices
from recipes.core.config import Config
from recipes.core.errors import Problems, UserError
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.run import BaseModel, Placement, PreparedData, Recipe, Run
from recipes.data.earlier_prompt import with_earlier_prompt
from recipes.data.history import seen_before
from recipes.data.prepare import check_data, prepare_data
from recipes.distributed.launcher import Launcher
from recipes.distributed.spawn import narrowed_to
from recipes.models.base_model import check_model_name
from recipes.models.hub import NotCached
from recipes.models.loading import model_config
from recipes.planning.auto_settings import with_auto_settings
from recipes.planning.machine import Machine, inspect_machine
from recipes.planning.placement import place
from recipes.planning.planner import Planner
from recipes.planning.teacher import (
    check_vocabulary,
    end_token_warnings,
    find_teacher,
    teacher_bytes,
    template_for_student,
)
from recipes.planning.torch_support import torch_problem
from recipes.planning.towers import with_towers
from recipes.planning.workload import real_workload
from recipes.run_folder import folder
from recipes.run_folder.claim import holds_run_with_earlier_defaults
from recipes.run_folder.earlier_run import Start, find_start
from recipes.run_folder.identity import RUNS, describe, folder_name
from recipes.run_folder.migrate import with_released_defaults, with_released_epochs
from recipes.run_folder.resume import check_same_rows, with_recorded_reasons
from recipes.run_folder.schema import RunRecord
from recipes.system.permissions import keep_as_private_as
from recipes.terminal.console import command_line

_EARLIER_DEFAULTS = "an earlier release began this run, so it keeps that release's defaults"


def check(
    recipe: Recipe, config: Config, instances: Sequence[Plugin], launcher: Launcher | None, *, has_table: bool
) -> tuple[Start, Planner]:
    """Everything that can be known at once, without torch or the network. All problems are raised together."""
    problems = Problems()
    problems.add(unmet_needs(config, has_table=has_table))
    machine = inspect_machine()
    with narrowed_to(_likely_placement(config, machine, launcher)):
        start, plugins = _check_command(recipe, config, instances, problems, has_table=has_table)
    with problems.collecting():
        if config.hardware != "auto":
            raise UserError(
                f"hardware={config.hardware} is for recipes.plan. A run takes this machine's, so leave it out."
            )
        planner = Planner(recipe, start.config, machine, launcher, plugins)
        plan = planner.outline()
        problems.add(missing_plugins(start.config, plan, plugins) if plugins else ())
        if plan.placement.gpus and (problem := torch_problem(machine, plan.placement.gpus)):
            problems.add([problem])
    for plugin in plugins.values():
        with problems.collecting():
            problems.add(problems_found_by(plugin, start.config))
    problems.raise_if_any()
    return start, planner


def place_on_node(recipe: Recipe, config: Config, instances: Sequence[Plugin], *, has_table: bool) -> Placement:
    """For one node of several, before their ranks are counted. Its `gpus` are those that the ranks must see."""
    ungrouped = config.with_values({"parallel.context": "auto", "parallel.replicas": "auto"})
    planner = check(recipe, ungrouped, instances, None, has_table=has_table)[1]
    placement, visible = planner.outline().placement, planner.machine.gpus
    if isinstance(config.devices, list):  # whose numbers count all that are visible
        return replace(placement, gpus=tuple(gpu.uuid for gpu in visible))
    busy = [gpu for gpu in visible if gpu.is_busy and gpu.uuid not in placement.gpus]
    return replace(placement, warnings=(*placement.warnings, *[f"this node {placement.reason}."] * bool(busy)))


def unmet_needs(config: Config, *, has_table: bool = False) -> list[str]:
    needs = config.unmet_needs(has_table=has_table)
    return [f"this experiment needs {what}. Add {key}=..." for key, what in needs.items()]


def check_without_devices(recipe: Recipe, config: Config) -> tuple[Start, dict[str, Plugin]]:
    """For a command that may run on another machine than the run will."""
    problems = Problems()
    checked = _check_command(recipe, config, (), problems, has_table=False)
    problems.raise_if_any()
    return checked


def prepare(start: Start, planner: Planner, table: Any, job: SweepJob | None) -> tuple[Run, RunRecord]:
    """The run, and its record for config.yaml. No weights are downloaded yet.

    A run that an earlier release began with the same command goes on under that release's defaults. Its folder may be
    named by a hash of its rows, so the rows are first prepared under those defaults to see whether they lead there.
    """
    if any(
        holds_run_with_earlier_defaults(candidate, start.config) for candidate in _possible_folders(start.config, job)
    ):
        with suppress(UserError):  # today's defaults meet the same mistake, or else are free of it
            run, record = _prepare(_as_released(start), planner, table, job)
            if holds_run_with_earlier_defaults(run.folder, run.config):
                record = record.with_run_fields(defaults_version=folder.read_record(run.folder).run.defaults_version)
                return replace(run, data=replace(run.data, notes=(*run.data.notes, _EARLIER_DEFAULTS))), record
    return _prepare(with_teachers_template(start), planner, table, job)


def with_teachers_template(start: Start) -> Start:
    """Give a student that has no chat template its teacher's. A run that is continued keeps the one that it had."""
    if start.config.resume or start.config.model.chat_template or not start.config.teacher.name:
        return start
    with suppress(UserError):  # which preparing the run meets again, and tells of beside any others
        template = template_for_student(start.config, start.resolve())
        if template:
            return replace(start, config=start.config.with_values({"model.chat_template": template}))
    return start


def _as_released(start: Start) -> Start:
    if start.config.resume:  # which has the run's recorded settings already
        return start
    return replace(start, config=with_released_defaults(start.config), has_released_defaults=True)


def _possible_folders(config: Config, job: SweepJob | None) -> Iterable[Path]:
    """The folders of which one may turn out to be this run's."""
    if job:
        return job.sweep_folder.glob("*")
    if config.output_dir:
        return [Path(config.output_dir)]
    return RUNS.glob("*")


def _prepare(start: Start, planner: Planner, table: Any, job: SweepJob | None) -> tuple[Run, RunRecord]:
    recipe, config, plugins, outline = planner.recipe, start.config, planner.plugins, planner.outline()
    if not are_tested():  # every trainer checks too, but only once the weights have been downloaded
        check_libraries()
    if start.earlier:  # whose rows this run's weights hold too
        keep_as_private_as([start.earlier / folder.CONFIG])
    problems = Problems()
    with problems.collecting():
        check_trl_settings(recipe, config, outline.placement.kind)
    with problems.collecting(), naming_download(recipe, config):
        model = start.resolve()
        config, data = settled_rows(recipe, start, model, plugins, table)
        teacher = find_teacher(config, plugins.values())
        if teacher:
            check_vocabulary(config, teacher, data.tokenizer)
            data = replace(data, warnings=(*data.warnings, *end_token_warnings(config, teacher, data)))
        if data.added_token_ids and outline.layout.gathers_on_call:
            tokens = " ".join(data.tokenizer.convert_ids_to_tokens(list(data.added_token_ids)))
            raise UserError(
                f"parallel={outline.layout.name} cannot train added tokens, and this model has yet to learn {tokens}. "
                "Use parallel=fsdp, which shards as much."
            )
        model = with_towers(config, model, data, outline.layout)
        if data.held_out is None and config.trainer_settings.get("eval_strategy", "no") != "no":
            fix = "Set dataset.eval_fraction or dataset.eval_path."
            raise UserError("\n".join([f"train.eval_strategy needs held-out rows. {fix}", *data.warnings]))
    problems.raise_if_any()
    check_same_rows(recipe, config, data.digest)

    workload = replace(real_workload(config, recipe.rows, model, data), teacher_bytes=teacher_bytes(config, teacher))
    forecast = replace(planner, config=config).plan(model_config(model, start.base.trust_remote_code), workload)
    record = describe(recipe, config, forecast.plan, model, data, plugins, teacher)
    derived = sorted(config.trainer_settings.keys() - start.config.trainer_settings.keys())
    if derived:
        record = record.with_run_fields(derived=derived)  # from the rows, so a repeat on others finds them anew
    if data.vision or start.learnt_images:
        record = record.with_run_fields(has_images=True)
    fingerprint = record.run.fingerprint
    default = RUNS / folder_name(recipe.name, folder.short_name(model.name), data.name, digest=fingerprint)
    wanted = job.folder(fingerprint) if job else Path(config.output_dir or default)
    if not config.force and (config.fresh or not folder.finished_summary(wanted)):
        forecast.refuse_if_short(wanted)
    return Run(recipe, config, forecast.plan, model, data, plugins, wanted, teacher=teacher), record


def settled_rows(
    recipe: Recipe, start: Start, model: BaseModel, plugins: Mapping[str, Plugin], table: Any = None
) -> tuple[Config, PreparedData]:
    """With the config, once the settings that follow from the rows are in it."""
    data = prepare_data(
        start.config,
        model,
        plugins,
        recipe.rows,
        table=table,
        seen=seen_before(start),
        takes_images=recipe.takes_images,
    )
    data = with_earlier_prompt(start, data, recipe.rows)
    if start.has_released_defaults:
        config = with_released_epochs(start.config, data)
    else:
        config = with_auto_settings(with_recorded_reasons(start.config), recipe.default_rules, model, data)
    return recipe.settle(config, model, data) if recipe.settle else (config, data)


@contextmanager
def naming_download(recipe: Recipe, config: Config) -> Iterator[None]:
    """Answer a cache miss with the command that fetches all that this run needs."""
    try:
        yield
    except NotCached as miss:
        sources = ("model", "dataset", "experiment", "teacher")
        asked = [
            item for item in config.overrides if key_of(item).partition(".")[0] in sources and item != "dataset=sample"
        ]
        words = [f"{key_of(item)}={value_of(item)}" for item in asked if not key_of(item).startswith("dataset.columns")]
        command = command_line("download", f"recipe={recipe.command}", *words)
        raise UserError(f"{miss}\nWhere there is a network and the same cache, run:\n{command}") from miss


def _likely_placement(config: Config, machine: Machine, launcher: Launcher | None) -> Placement | None:
    """Before the user's plugins are imported, so without a layout that one of them provides."""
    with suppress(UserError):  # the planner will say so
        return place(config, provided(ParallelLayout).get(config.parallel.name), machine, launcher)
    return None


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
    problems.add([*wrong_choices(recipe, config), *recipe.rows.check(config.dataset), *recipe.check(start.config)])
    return start, plugins
