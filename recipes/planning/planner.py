"""Makes a run's plan: every choice that `auto` leaves to us, each with its reason. Nothing amends it afterwards."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from recipes.compat.models import stored_quantization
from recipes.config.plugins import provided
from recipes.core.config import Config
from recipes.core.errors import Problems, UserError, first_line
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.quantizer import Quantizer
from recipes.core.run import GIB, Choice, Plan, Recipe
from recipes.distributed.group import from_all_ranks
from recipes.distributed.launcher import Launcher
from recipes.models.experts import dense_mlps
from recipes.models.prequantized import quantizer_of
from recipes.planning.activation_checkpointing import MLP_TILE
from recipes.planning.fitting import Fit, cautious_limit, device_capacity, largest_limit, largest_that_fits
from recipes.planning.forecast import Forecast, host_bytes
from recipes.planning.grouping import context_problem, contexts_for, grouping_problems
from recipes.planning.hardware import described_machine
from recipes.planning.layout import asked_layout, choose_layout, choose_quantizer
from recipes.planning.machine import Machine
from recipes.planning.placement import place
from recipes.planning.precision import choose_precision
from recipes.planning.suggestions import suggest
from recipes.planning.workload import Workload
from recipes.system.memory import free_host_bytes

if TYPE_CHECKING:
    from recipes.planning.memory import MemoryModel


@dataclass(frozen=True)
class Planner:
    recipe: Recipe
    config: Config
    machine: Machine
    launcher: Launcher | None = None
    plugins: Mapping[str, Plugin] = field(default_factory=dict)

    def outline(self, model_type: str = "", stored_in: str | None = None) -> Plan:
        """The plan before anything is known of memory. It needs no torch, and already has the devices for good."""
        config, parallel, launcher = self.config, self.config.parallel, self.launcher
        asked = asked_layout(config, launcher, self._layouts)
        if asked is None and parallel.replicas not in ("auto", 1):
            asked = next((layout for layout in self._layouts.values() if layout.replicates), None)
        quantizer = choose_quantizer(config, self._quantizers, stored_in)
        placement = place(config, asked, self.machine, launcher)
        layout = choose_layout(asked, placement, launcher, self._layouts)
        offload = config.parallel.offload or bool(launcher and launcher.offload and layout.value.shards_optimizer)
        problems, precision = Problems(), None
        with problems.collecting():
            precision = choose_precision(config, self.machine, placement, launcher, model_type)
        problems.add(layout.value.problems(config, quantizer.value, precision.value if precision else None, offload))
        problems.add(_clashes_with_fp8(layout.value, quantizer.value) if config.precision == "fp8" else ())
        problems.add(grouping_problems(config, layout.value, placement.world_size))
        problems.raise_if_any()
        assert precision
        context, replicas = (1 if count == "auto" else count for count in (parallel.context, parallel.replicas))
        return Plan(
            placement=placement,
            parallel=Choice(layout.value.name, layout.reason),
            precision=precision,
            quantization=Choice(quantizer.value.name, quantizer.reason),
            pass_limit=largest_limit(config, placement, context),
            offload=offload,
            layout_is_asked=asked is not None,
            local_ranks=launcher.local_world_size if launcher else placement.world_size,
            machine=self.machine,
            layout=layout.value,
            quantizer=quantizer.value,
            context=context,
            replicas=replicas,
        )

    def plan(self, shape: Any, workload: Workload) -> Forecast:
        """The whole plan, for a model with this config. Ranks from a launcher all come to the same one."""
        from recipes.planning.memory import MemoryModel  # imports torch

        outline = replace(self._outline_for(shape), heaviest_rows=workload.rows)
        capacity = min(from_all_ranks(device_capacity(outline)))
        on_nodes = set(from_all_ranks(outline.local_ranks))
        nodes = outline.placement.world_size // outline.local_ranks if len(on_nodes) == 1 < min(on_nodes) else 1
        try:
            model = MemoryModel(self.recipe, shape, trusted=self.config.model.trust_remote_code)
            fit = self._fit(model, outline, workload, capacity, nodes)
        except UserError:
            raise
        except Exception as error:  # a model's own code runs here, and may need values or kernels
            why = f"its layers do not run without weights: {first_line(error)}"
            return Forecast(self.config, replace(outline, pass_limit=cautious_limit(outline), memory=Choice(None, why)))
        would_fit = functools.partial(self._would_fit, model)
        suggestions = []
        if not fit.fits:
            targets = model.targets_beside_experts(self.config, workload)
            known = self._layouts.values(), self._quantizers.values(), targets
            suggestions = list(suggest(self.config, fit.plan, workload, *known, would_fit))
        return Forecast(
            self.config,
            replace(fit.plan, memory=Choice(fit.memory, f"of {capacity / GIB:.1f} free")),
            capacity=capacity,
            steps=workload.steps,
            parameters=model.parameters,
            worst=model.worst_micro_batch(self.config, fit.plan, workload),
            would_fit=functools.partial(would_fit, self.config),
            suggestions=tuple(suggestions),
        )

    @functools.cached_property
    def _layouts(self) -> dict[str, ParallelLayout]:
        return provided(ParallelLayout, self.plugins.values())

    @functools.cached_property
    def _quantizers(self) -> dict[str, Quantizer]:
        return provided(Quantizer, self.plugins.values())

    def _outline_for(self, shape: Any) -> Plan:
        return self.outline(shape.get_text_config().model_type, quantizer_of(stored_quantization(shape)))

    def _fit(self, model: MemoryModel, plan: Plan, workload: Workload, capacity: float, nodes: int = 1) -> Fit:
        """The first way that fits, of those that the settings leave open. Or else the leanest with whole rows."""
        config, ranks = self.config, plan.placement.world_size
        contexts, why = contexts_for(config, model.whole, ranks, workload.longest)
        contexts, why = ([1], "a row with an image stays whole") if workload.pixel_values else (contexts, why)
        if plan.context not in contexts:
            raise UserError(context_problem(plan.context, contexts, why))
        is_open = config.parallel.context == "auto" and plan.layout.splits_rows
        can_tile = config.chooses_checkpoints and config.speed == "auto" and not plan.layout.gathers_on_call
        can_tile = can_tile and workload.longest > MLP_TILE and bool(dense_mlps(model.whole))
        first = leanest = None
        for context, tiles in itertools.product(contexts if is_open else [plan.context], (False, True)[: 1 + can_tile]):
            for way in self._ways(replace(plan, context=context, tiles_mlp=tiles), nodes):
                fit = largest_that_fits(model, config, way, workload, capacity)
                fit = replace(fit, plan=replace(fit.plan, parallel=_explained(fit, plan, first)))
                if fit.fits:
                    return fit
                first, leanest = first or fit, fit if context == plan.context else leanest
        assert leanest
        return leanest

    def _ways(self, plan: Plan, nodes: int) -> Iterator[Plan]:
        """Under `parallel=auto`, a whole copy on each rank and then shards; within a node before across nodes."""
        layouts, other = [plan.layout], self._layouts.get(plan.layout.if_too_large or "")
        is_open = other and other.plugin in self.plugins and not plan.layout_is_asked
        if other and is_open and not any(other.problems(self.config, plan.quantizer, None, plan.offload)):
            layouts.append(other)
        for layout in layouts:
            if nodes > 1 and layout.replicates and self.config.parallel.replicas == "auto":
                yield replace(plan, layout=layout, replicas=nodes)
            yield replace(plan, layout=layout)

    def _would_fit(self, model: MemoryModel, config: Config, workload: Workload) -> bool:
        is_here = config.hardware == "auto"
        planner = replace(
            self, config=config, machine=self.machine if is_here else described_machine(config), launcher=None
        )
        outline = planner._outline_for(model.config)
        try:
            fit = planner._fit(model, outline, workload, device_capacity(outline))
        except UserError:  # such rows cannot be split as asked
            return False
        return fit.fits and not (is_here and host_bytes(fit.plan, fit.memory) > free_host_bytes())


def _explained(fit: Fit, outline: Plan, first: Fit | None) -> Choice[str]:
    """`first` is the way that was tried before all others, if that did not fit."""
    plan, reasons = fit.plan, [outline.parallel.reason]
    if first and plan.layout != outline.layout:
        whole = f"a whole copy on each rank, as under {outline.layout.name}"
        reasons = [f"{whole}, would take {first.memory.total / GIB:.1f} GiB"]
    elif fit.fits and plan.layout.if_too_large and not plan.layout_is_asked:
        reasons = ["a whole copy of the model fits on each rank"]
    reasons += ["each node can hold the shards"] * (plan.replicas != outline.replicas)
    reasons += ["the longest row fits no single rank"] * (plan.context != outline.context)
    return Choice(plan.layout.name, "; ".join(reasons))


def _clashes_with_fp8(layout: ParallelLayout, quantizer: Quantizer) -> Iterator[str]:
    clashes = [f"quantization={quantizer.name}"] * (not quantizer.is_fusable)
    for setting in clashes + [f"parallel={layout.name}"] * layout.gathers_on_call:
        yield f"precision=fp8 is for the frozen matmuls of the fused LoRA layer, so not for {setting}. Use bf16."
