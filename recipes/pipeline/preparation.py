"""Prepares a checked run's rows and completes its plan. No weights are downloaded, and the run has no folder yet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes.cli.sweep import SweepJob
from recipes.compat.checks import are_tested, check_libraries
from recipes.config.keys import is_in_our_sections
from recipes.config.overrides import key_of, value_of
from recipes.config.trl_settings import check_trl_settings
from recipes.core.config import Config
from recipes.core.errors import Problems, UserError
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.run import BaseModel, Component, PreparedData, Recipe, Run
from recipes.data.history import seen_before
from recipes.data.prepare import prepare_data
from recipes.data.rules_of_run import with_earlier_prompt
from recipes.methods.components import (
    COMPONENTS,
    component_warnings,
    find_components,
    frozen_model_bytes,
    with_component_settings,
)
from recipes.models.hub import NotCached
from recipes.models.loading import model_config
from recipes.planning.auto_settings import with_auto_settings
from recipes.planning.planner import Planner
from recipes.planning.towers import with_towers
from recipes.planning.workload import real_workload
from recipes.run_folder import folder
from recipes.run_folder.claim import holds_run_with_earlier_defaults
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.identity import RUNS, folder_name, make_record
from recipes.run_folder.migrate import (
    RELEASED_DEFAULTS_VERSION,
    with_defaults_of_version_2,
    with_released_defaults,
    with_released_epochs,
)
from recipes.run_folder.resume import check_same_rows, with_recorded_reasons
from recipes.run_folder.schema import RunRecord
from recipes.system.permissions import keep_as_private_as
from recipes.system.secrets import hide_in_typed_text
from recipes.terminal.console import command_line

_EARLIER_DEFAULTS = "an earlier release began this run, so it keeps that release's defaults"


def prepare(start: Start, planner: Planner, table: Any, job: SweepJob | None) -> tuple[Run, RunRecord]:
    """Return the run, and its record for config.yaml.

    A run that an earlier release began with the same command goes on under that release's defaults. Its folder may be
    named by a hash of its rows, so the rows are first prepared under those defaults to see whether they lead there.
    """
    for version in _earlier_defaults_versions(start.config, job):
        with suppress(UserError):  # today's defaults meet the same mistake, or else are free of it
            run, record = _prepare(_under_earlier_defaults(start, version), planner, table, job)
            if holds_run_with_earlier_defaults(run.folder, run.config):
                record = record.with_run_fields(defaults_version=folder.read_record(run.folder).run.defaults_version)
                return replace(run, data=run.data.with_note(_EARLIER_DEFAULTS)), record
    return _prepare(settled_start(start), planner, table, job)


def settled_start(start: Start) -> Start:
    """Return the start with the settings that its components decide. A resumed run keeps those that it had."""
    if start.config.resume:
        return start
    try:
        return replace(start, config=with_component_settings(start.config, start.resolve))
    except UserError:  # preparing the run meets it again, and tells of it beside any others
        return start


def settled_rows(
    recipe: Recipe, start: Start, model: BaseModel, plugins: Mapping[str, Plugin], table: Any = None
) -> tuple[Config, PreparedData]:
    """Prepare the rows, and return them with a config that has the settings which follow from them."""
    data = prepare_data(
        start.config,
        model,
        plugins,
        recipe.rows,
        table=table,
        seen=seen_before(start),
        left_out=start.left_out_prompts,
        takes_images=recipe.takes_images,
    )
    data = with_earlier_prompt(start, data, recipe.rows)
    if start.has_released_defaults:
        config = with_released_epochs(start.config, data)
    else:
        config = with_auto_settings(with_recorded_reasons(start.config), recipe.default_rules, model, data)
    if recipe.settle:
        config, data = recipe.settle(config, model, data)
    return config, data.with_warnings(component_warnings(config, data))


@contextmanager
def naming_download(recipe: Recipe, config: Config) -> Iterator[None]:
    """Answer a cache miss with the command that fetches all that this run needs."""
    try:
        yield
    except NotCached as miss:
        command = command_line("download", f"recipe={recipe.command}", *_overrides_that_name_sources(config))
        raise UserError(f"{miss}\nWhere there is a network and the same cache, run:\n{command}") from miss


def _prepare(start: Start, planner: Planner, table: Any, job: SweepJob | None) -> tuple[Run, RunRecord]:
    """Return the run and its record under the settings of `start`, or raise `UserError` if it cannot work or fit."""
    recipe = planner.recipe
    if not are_tested():  # every trainer checks too, but only once the weights have been downloaded
        check_libraries()
    if start.earlier:  # whose rows this run's weights hold too
        keep_as_private_as([start.earlier / folder.CONFIG])
    config, model, data, components = _checked_inputs(start, planner, table)
    check_same_rows(recipe, config, data.digest)

    workload = real_workload(config, recipe.rows, model, data)
    workload = replace(workload, frozen_model_bytes=frozen_model_bytes(config, components))
    forecast = replace(planner, config=config).plan(model_config(model, start.base.trust_remote_code), workload)

    record = make_record(recipe, config, forecast.plan, model, data, planner.plugins, components)
    derived = sorted(config.trainer_settings.keys() - start.config.trainer_settings.keys())
    if derived:  # these follow from the rows, so a repeat on other rows finds them anew
        record = record.with_run_fields(derived=derived)
    if data.vision or start.learnt_images:
        record = record.with_run_fields(has_images=True)

    fingerprint = record.run.fingerprint
    if job:
        run_folder = job.folder(fingerprint)
    elif config.output_dir:
        run_folder = Path(config.output_dir)
    else:
        run_folder = RUNS / folder_name(recipe.name, folder.short_name(model.name), data.name, digest=fingerprint)
    if not config.force and (config.fresh or not folder.finished_summary(run_folder)):
        forecast.refuse_if_short(run_folder)
    return Run(recipe, config, forecast.plan, model, data, planner.plugins, run_folder, components=components), record


def _checked_inputs(
    start: Start, planner: Planner, table: Any
) -> tuple[Config, BaseModel, PreparedData, tuple[Component, ...]]:
    """Return the settled config, the model, the prepared rows and the components.

    A problem with any of them is raised together with those that TRL's config class finds.
    """
    outline = planner.outline()
    problems = Problems()
    with problems.collecting():
        check_trl_settings(planner.recipe, start.config, outline.placement.kind)
    with problems.collecting(), naming_download(planner.recipe, start.config):
        model = start.resolve()
        config, data = settled_rows(planner.recipe, start, model, planner.plugins, table)
        components = find_components(config, planner.plugins.values())
        for component in components:
            data = data.with_warnings(component.check_models(config, data))
        _check_added_tokens(data, outline.layout)
        model = with_towers(config, model, data, outline.layout)
        if data.held_out is None and config.trainer_settings.get("eval_strategy", "no") != "no":
            fix = "Set dataset.eval_fraction or dataset.eval_path."
            raise UserError("\n".join([f"train.eval_strategy needs held-out rows. {fix}", *data.warnings]))
    problems.raise_if_any()
    return config, model, data, components


def _check_added_tokens(data: PreparedData, layout: ParallelLayout) -> None:
    """Raise `UserError` if the run adds tokens under a layout that cannot train their embeddings."""
    if data.added_token_ids and layout.gathers_on_call:
        tokens = " ".join(data.tokenizer.convert_ids_to_tokens(list(data.added_token_ids)))
        raise UserError(
            f"parallel={layout.name} cannot train added tokens, and this model has yet to learn {tokens}. "
            "Use parallel=fsdp, which shards as much."
        )


def _earlier_defaults_versions(config: Config, job: SweepJob | None) -> list[int]:
    """Return the earlier versions of the defaults under which this run may have begun, oldest first."""
    versions = set()
    for candidate in _possible_folders(config, job):
        if holds_run_with_earlier_defaults(candidate, config):
            versions.add(folder.read_record(candidate).run.defaults_version)
    return sorted(versions)


def _under_earlier_defaults(start: Start, version: int) -> Start:
    """Return the start with an earlier version of the defaults. A resumed run has its recorded settings already."""
    if start.config.resume:
        return start
    if version == RELEASED_DEFAULTS_VERSION:
        return replace(start, config=with_released_defaults(start.config), has_released_defaults=True)
    return settled_start(replace(start, config=with_defaults_of_version_2(start.config)))


def _possible_folders(config: Config, job: SweepJob | None) -> Iterable[Path]:
    """Return the existing folders of which one may turn out to be this run's."""
    if job:
        return job.sweep_folder.glob("*")
    if config.output_dir:
        return [Path(config.output_dir)]
    return RUNS.glob("*")


def _overrides_that_name_sources(config: Config) -> list[str]:
    """Return those of the command's overrides that decide what must be downloaded, as plain KEY=VALUE.

    With flags, groups or keys of the user's own, any argument may decide that, so all are returned.
    """
    has_flags = any(argument.startswith("-") for argument in config.arguments)
    if has_flags or not all(is_in_our_sections(key_of(override)) for override in config.overrides):
        return [hide_in_typed_text(argument) for argument in config.arguments]

    sections = {"model", "dataset", "experiment"} | {kind.key for kind in COMPONENTS if kind.has_downloads}
    overrides = []
    for override in config.overrides:
        key = key_of(override)
        if key.partition(".")[0] in sections and override != "dataset=sample" and not key.startswith("dataset.columns"):
            overrides.append(f"{key}={value_of(override)}")
    return overrides
