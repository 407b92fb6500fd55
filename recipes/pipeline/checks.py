"""What can be known of a run at once, without torch or the network. All problems are raised together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from recipes.config.plugins import load_plugins, missing_plugins, problems_found_by, provided
from recipes.config.trl_settings import wrong_choices
from recipes.core.config import Config
from recipes.core.errors import Problems, UserError
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.run import Placement, Recipe
from recipes.data.prepare import check_data
from recipes.distributed.launcher import Launcher
from recipes.distributed.spawn import only_visible_gpus
from recipes.methods.components import component_problems
from recipes.models.base_model import check_model_name
from recipes.planning.machine import Machine, inspect_machine
from recipes.planning.placement import choose_placement
from recipes.planning.planner import Planner
from recipes.planning.torch_support import torch_problem
from recipes.run_folder.earlier_run import Start, find_start


def check(
    recipe: Recipe, config: Config, instances: Sequence[Plugin], launcher: Launcher | None, *, has_table: bool
) -> tuple[Start, Planner]:
    """Check the command, the machine and the plugins, and return what the run starts from and its planner.

    `instances` are plugins that a Python caller has passed, and `has_table` says whether it has passed rows.
    """
    problems = Problems()
    problems.add(unmet_needs(config, has_table=has_table))
    machine = inspect_machine()
    with only_visible_gpus(
        _likely_placement(config, machine, launcher)
    ):  # a user's plugin may start CUDA as it is imported
        start, plugins = _check_command(recipe, config, instances, problems, has_table=has_table)

    with problems.collecting():
        if config.hardware != "auto":
            fix = "A run takes this machine's, so leave it out."
            raise UserError(f"hardware={config.hardware} is for recipes.plan. {fix}")
        planner = Planner(recipe, start.config, machine, launcher, plugins)
        plan = planner.outline()
        if plugins:  # if none could be loaded, that is a problem already
            problems.add(missing_plugins(start.config, plan, plugins))
        if plan.placement.gpus:
            problem = torch_problem(machine, plan.placement.gpus)
            if problem:
                problems.add([problem])

    for plugin in plugins.values():
        with problems.collecting():
            problems.add(problems_found_by(plugin, start.config))
    problems.raise_if_any()
    return start, planner


def check_without_devices(recipe: Recipe, config: Config) -> tuple[Start, dict[str, Plugin]]:
    """Check the command alone, and return what the run starts from and its plugins.

    This is for `plan` and `preview`, which may run on another machine than the run will.
    """
    problems = Problems()
    checked = _check_command(recipe, config, (), problems, has_table=False)
    problems.raise_if_any()
    return checked


def place_on_node(recipe: Recipe, config: Config, instances: Sequence[Plugin], *, has_table: bool) -> Placement:
    """Check the run, and return the devices that it would take on this one node of several.

    The nodes' ranks are not counted yet, so settings that group ranks are left out. The placement's `gpus` are those
    that this node's ranks must see.
    """
    ungrouped = config.with_values({"parallel.context": "auto", "parallel.replicas": "auto"})
    _, planner = check(recipe, ungrouped, instances, None, has_table=has_table)
    placement = planner.outline().placement
    visible = planner.machine.gpus
    if isinstance(config.devices, list):  # whose numbers count all that are visible
        return replace(placement, gpus=tuple(gpu.uuid for gpu in visible))
    if any(gpu.is_busy and gpu.uuid not in placement.gpus for gpu in visible):
        return replace(placement, warnings=(*placement.warnings, f"this node {placement.reason}."))
    return placement


def unmet_needs(config: Config, *, has_table: bool = False) -> list[str]:
    """Return a problem for each key that the chosen experiment leaves to its user, and the command does not give."""
    needs = config.unmet_needs(has_table=has_table)
    return [f"this experiment needs {what}. Add {key}=..." for key, what in needs.items()]


def _check_command(
    recipe: Recipe, config: Config, instances: Sequence[Plugin], problems: Problems, *, has_table: bool
) -> tuple[Start, dict[str, Plugin]]:
    """Add what is wrong with the model, the data, the plugins and the settings to `problems`.

    Returns what the run starts from and its plugins, as far as they could be found.
    """
    start = Start(config, config.model)
    plugins = {}
    with problems.collecting():
        start = find_start(config)
        check_model_name(start.base.name)
    with problems.collecting():
        check_data(start.config, has_table=has_table)
    with problems.collecting():
        plugins = load_plugins(start.config, instances)
    problems.add(wrong_choices(recipe, config))
    problems.add(recipe.rows.check(config.dataset))
    problems.add(component_problems(start.config))
    problems.add(recipe.check(start.config))
    return start, plugins


def _likely_placement(config: Config, machine: Machine, launcher: Launcher | None) -> Placement | None:
    """Return the devices that the run will take unless a user's plugin brings the layout, or None if it has none."""
    try:
        return choose_placement(config, provided(ParallelLayout).get(config.parallel.name), machine, launcher)
    except UserError:  # the planner will meet it again, and tell of it
        return None
