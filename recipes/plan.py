"""Say whether a run fits, and how.

Usage: python -m recipes.plan [recipe=sft|dpo] [hardware=t4 devices=2] [json=true] [the run's overrides]

It loads no weights. hardware= plans for GPUs that this machine lacks, by name or by memory, as in hardware=24gb. It
exits with 0 whether or not the run fits.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipes import dpo, preflight, sft
from recipes.core.commands.progress import busy
from recipes.core.commands.terminal import STDERR, diverted, say
from recipes.core.commands.tool import run_tool
from recipes.core.composing.compose import compose
from recipes.core.errors import Problems, UserError
from recipes.core.folders.earlier_run import Start
from recipes.core.folders.identity import RUNS
from recipes.core.models.base_model import model_config, resolve_model
from recipes.core.models.hub import limit_hub_traffic
from recipes.core.plugin import Plugin
from recipes.core.plugin_set import problems_found_by
from recipes.core.run import GIB, BaseModel
from recipes.data.prepare import max_length_of
from recipes.data.sources.selection import select_sources
from recipes.planning.hardware import described_machine
from recipes.planning.machine import inspect_machine
from recipes.planning.plan import make_plan, suited_to
from recipes.planning.workload import Workload, assumed_workload, real_workload
from recipes.results.plan import show_plan

_RECIPES = {recipe.name: recipe for recipe in (sft.RECIPE, dpo.RECIPE)}


def plan(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    limit_hub_traffic()
    start, plugins = preflight.check_without_devices(_RECIPES[options["recipe"]], compose(options["recipe"], overrides))
    config, problems = start.config, Problems()
    problems.add(problem for plugin in plugins.values() for problem in problems_found_by(plugin, config))
    problems.raise_if_any()
    chosen = make_plan(config, inspect_machine() if config.hardware == "auto" else described_machine(config))
    report: dict[str, Any]
    with busy("counting"), diverted(Path(os.devnull), STDERR):
        from recipes.planning.forecast import CannotEstimate, device_capacity, forecast  # imports torch

        try:
            model, shape = _shape(start)
            chosen = suited_to(shape.get_text_config().model_type, config, chosen)
            workload, rows = _workload(start, model, shape, plugins)
            folder, capacity = Path(config.output_dir or RUNS / "new"), device_capacity(chosen)
            seen = forecast(config, chosen, shape, workload, folder, capacity=capacity, continues=bool(start.adapter))
        except CannotEstimate as reason:
            report = {"fits": None, "memory_gib": None, "suggestions": [], "problems": [f"cannot estimate: {reason}"]}
        else:
            chosen, report = seen.fit.plan, _figures(seen) | {"planned_for": rows}
    report = {
        "model": config.model.name,
        "parallel": chosen.parallel.value,
        "devices": chosen.placement.world_size * chosen.placement.stages,
        "precision": chosen.precision.value,
        "quantization": chosen.quantization.value,
        "micro_batch_size": None,
        "needs": config.unmet_needs(),
    } | report
    if options["json"] == "false":
        show_plan(report, chosen)
        for need in preflight.unmet_needs(config):
            say(f"To train, {need}")
    return report


def _shape(start: Start) -> tuple[BaseModel | None, Any]:
    """The model, unless only its preset knows it, and its config."""
    from transformers import AutoConfig

    from recipes.planning.forecast import CannotEstimate

    try:
        model = resolve_model(start.base, start.adapter)
        return model, model_config(model, start.base.trust_remote_code)
    except UserError as error:
        shape = dict(start.base.shape or {})
        if shape.pop("name", None) != start.base.name:
            raise CannotEstimate(error) from None
        return None, AutoConfig.for_model(**shape)


def _workload(start: Start, model: BaseModel | None, shape: Any, plugins: Mapping[str, Plugin]) -> tuple[Workload, str]:
    config, pairs = start.config, start.config.recipe == "dpo"
    length = max_length_of(config, getattr(shape.get_text_config(), "max_position_embeddings", None))
    why, selection = "the tokenizer cannot be reached", select_sources(config.dataset, pairs=pairs)
    if selection.name == "sample" and not config.dataset.path:
        why = "no data is named"
    elif model:
        try:
            workload = real_workload(config, model, preflight.prepare_rows(start, model, plugins, pairs=pairs))
            return (
                workload,
                f"the heaviest step of {selection.described}; its longest row has {workload.longest:,} tokens",
            )
        except UserError:
            if not any(source.is_on_hub for source in selection.all):
                raise
            why = "the data cannot be reached"
    return assumed_workload(config, length), f"rows of max_length, {length:,} tokens, since {why}"


def _figures(seen: Any) -> dict[str, Any]:
    memory = seen.fit.memory
    parts = {name: getattr(memory, name) for name in ("weights", "gradients", "optimizer", "activations")}
    parts |= {"other": memory.buffers + memory.runtime, "total": memory.total}
    return {
        "fits": not seen.shortages,
        "parameters": seen.parameters,
        "micro_batch_size": seen.worst_pass.rows,
        "tokens_per_pass": seen.worst_pass.tokens,
        "recomputed_layers": memory.recomputed_layers,
        "memory_gib": {name: round(size / GIB, 6) for name, size in parts.items()},
        "free_gib": round(seen.fit.capacity / GIB, 3),
        "host_gib": round(seen.host_bytes / GIB, 3),
        "disk_gib": round(seen.disk_bytes / GIB, 3),
        "problems": list(seen.shortages),
        "suggestions": [one.overrides for one in seen.suggestions],
        "suggestion_notes": [one.price for one in seen.suggestions],
    }


if __name__ == "__main__":
    sys.exit(run_tool(plan, __doc__, {"recipe": tuple(_RECIPES)}, sys.argv[1:]))
