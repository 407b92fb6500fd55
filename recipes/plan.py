"""Say whether a run fits, and how.

Usage: python -m recipes.plan [recipe=NAME|FILE.py] [hardware=t4 devices=2] [json=true] [the run's arguments]

It loads no weights. hardware= plans for GPUs that this machine lacks, by name or by memory, as in hardware=24gb. It
exits with 0 whether or not the run fits. With -m, it prints one table of what fits:

  python -m recipes.plan -m model=qwen3_8b hardware=t4,24gb quantization=none,nf4
"""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes.cli.each_job import for_each_job
from recipes.cli.plan_view import show_plan, show_plans
from recipes.cli.tool import run_tool
from recipes.config.plugins import problems_found_by
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.config import Config
from recipes.core.errors import Problems, UserError
from recipes.core.run import GIB, BaseModel, Memory, Plan, Recipe
from recipes.data.prepare import max_length_of
from recipes.data.readers.selection import select_sources
from recipes.methods.components import find_components, frozen_model_bytes
from recipes.models.loading import model_config
from recipes.pipeline.checks import check_without_devices, unmet_needs
from recipes.pipeline.preparation import settled_rows
from recipes.planning.forecast import Forecast, host_bytes
from recipes.planning.hardware import described_machine
from recipes.planning.machine import inspect_machine
from recipes.planning.planner import Planner
from recipes.planning.towers import with_towers
from recipes.planning.workload import Workload, assumed_workload, real_workload
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.identity import RUNS
from recipes.terminal.console import STDERR, divert_to_log, say
from recipes.terminal.progress import busy


def plan(options: dict[str, str], arguments: list[str]) -> dict[str, Any]:
    """Plan a run, or each job of a sweep, show the result, and return the command's JSON."""
    recipe = find_recipe(options["recipe"])
    shows = options["json"] == "false"
    report = for_each_job(
        recipe,
        arguments,
        work=functools.partial(_plan_run, recipe, shows=shows),
        work_in_sweep=functools.partial(_plan_run, recipe, shows=False),
    )
    if shows and "jobs" in report:
        show_plans(report["jobs"])
    return report


def _plan_run(recipe: Recipe, config: Config, *, shows: bool) -> dict[str, Any]:
    """Plan one run for this machine or a described one, and return its JSON."""
    start, plugins = check_without_devices(recipe, config)
    config = start.config
    problems = Problems()
    for plugin in plugins.values():
        problems.add(problems_found_by(plugin, config))
    problems.raise_if_any()

    machine = inspect_machine() if config.hardware == "auto" else described_machine(config)
    planner = Planner(recipe, config, machine, plugins=plugins)
    outline = planner.outline()
    with busy("counting"), divert_to_log(Path(os.devnull), STDERR):
        chosen, figures = _estimate(planner, outline, start)

    report = {
        "model": config.model.name,
        "parallel": chosen.parallel.value,
        "devices": chosen.placement.world_size * chosen.placement.stages,
        "context": chosen.context,
        "replicas": chosen.replicas,
        "precision": chosen.precision.value,
        "quantization": chosen.quantization.value,
        "micro_batch_size": None,
        "longest_row": None,
        "needs": config.unmet_needs(),
        **figures,
    }
    if shows:
        show_plan(report, chosen)
        for need in unmet_needs(config):
            say(f"To train, {need}")
    return report


def _estimate(planner: Planner, outline: Plan, start: Start) -> tuple[Plan, dict[str, Any]]:
    """Return the complete plan with its figures of memory, or else the outline with the reason why there are none."""
    try:
        model, shape = _model_and_shape(start)
        frozen_bytes = frozen_model_bytes(start.config, find_components(start.config, planner.plugins.values()))
    except UserError as reason:
        return outline, _no_figures(reason)

    config, workload, planned_for = _workload(planner, start, model, shape)
    forecast = replace(planner, config=config).plan(shape, replace(workload, frozen_model_bytes=frozen_bytes))
    memory = forecast.plan.memory.value
    if memory is None:
        return forecast.plan, _no_figures(forecast.plan.memory.reason)

    def workload_of_length(length: int) -> Workload:
        kind = planner.recipe.rows
        return assumed_workload(config, kind, length, continues=bool(start.adapter), frozen_model_bytes=frozen_bytes)

    figures = _figures(forecast, memory, Path(config.output_dir or RUNS / "new"))
    return forecast.plan, figures | {
        "planned_for": planned_for,
        "longest_row": forecast.longest_row(workload_of_length),
    }


def _model_and_shape(start: Start) -> tuple[BaseModel | None, Any]:
    """Return the model and its transformers config. If it cannot be reached, return None and its preset's config."""
    from transformers import AutoConfig

    try:
        model = start.resolve()
        return model, model_config(model, start.base.trust_remote_code)
    except UserError:
        shape = dict(start.base.shape or {})
        if shape.pop("name", None) != start.base.name:
            raise
        return None, AutoConfig.for_model(**shape)


def _workload(planner: Planner, start: Start, model: BaseModel | None, shape: Any) -> tuple[Config, Workload, str]:
    """Return the config with the settings that follow from the rows, the work to plan for, and that work in words.

    That is the heaviest step of the real rows if they can be had, and else a step whose rows are all of `max_length`.
    """
    config = start.config
    kind = planner.recipe.rows
    length = max_length_of(config, getattr(shape.get_text_config(), "max_position_embeddings", None))
    selection = select_sources(config.dataset, sample=kind.sample)
    if selection.name == "sample" and not config.dataset.path:
        why = "no data is named"
    elif model is None:
        why = "the tokenizer cannot be reached"
    else:
        try:
            config, data = settled_rows(planner.recipe, start, model, planner.plugins)
            with_towers(config, model, data, planner.outline().layout)
            workload = real_workload(config, kind, model, data)
            longest = f"its longest row has {workload.longest:,} tokens"
            return config, workload, f"the heaviest step of {selection.description}; {longest}"
        except UserError:
            if not any(source.is_on_hub for source in selection.all):
                raise
            why = "the data cannot be reached"
    workload = assumed_workload(config, kind, length, continues=bool(start.adapter))
    return config, workload, f"rows of max_length, {length:,} tokens, since {why}"


def _no_figures(reason: object) -> dict[str, Any]:
    """Return the JSON fields of a plan whose memory cannot be estimated."""
    return {"fits": None, "memory_gib": None, "suggestions": [], "problems": [f"cannot estimate: {reason}"]}


def _figures(forecast: Forecast, memory: Memory, folder: Path) -> dict[str, Any]:
    """Return the JSON fields that say what the run needs, whether it fits, and what would fit instead."""
    shortages = list(forecast.shortages(folder))
    largest = forecast.largest_micro_batch
    assert largest
    parts = {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer": memory.optimizer,
        "activations": memory.activations,
        "other": memory.buffers + memory.runtime,
        "total": memory.total,
    }
    return {
        "fits": not shortages,
        "parameters": forecast.parameters,
        "micro_batch_size": largest.rows,
        "tokens_per_pass": largest.tokens,
        "recomputed_layers": memory.recomputed_layers,
        "memory_gib": {name: round(size / GIB, 6) for name, size in parts.items()},
        "free_gib": round(forecast.capacity / GIB, 3),
        "host_gib": round(host_bytes(forecast.plan, memory) / GIB, 3),
        "disk_gib": round(forecast.disk_bytes(memory) / GIB, 3),
        "problems": shortages,
        "suggestions": [suggestion.overrides for suggestion in forecast.suggestions],
        "suggestion_notes": [suggestion.drawbacks for suggestion in forecast.suggestions],
    }


if __name__ == "__main__":
    sys.exit(run_tool(plan, __doc__, {"recipe": DEFAULT_RECIPE}, sys.argv[1:]))
