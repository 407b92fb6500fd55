"""Makes a run's plan: every choice that `auto` leaves to us, each with its reason. Nothing amends it afterwards."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from recipes.compat.models import stored_quantization
from recipes.config.plugins import provided
from recipes.core.config import Config, Precision
from recipes.core.errors import Problems, UserError, first_line
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.quantizer import Quantizer
from recipes.core.run import GIB, Choice, Placement, Plan, Recipe
from recipes.distributed.group import from_all_ranks
from recipes.distributed.launcher import Launcher
from recipes.models.experts import dense_mlps
from recipes.models.prequantized import quantizer_of
from recipes.planning.activation_checkpointing import MLP_TILE
from recipes.planning.fitting import Fit, cautious_limit, device_capacity, fit_micro_batch, largest_limit
from recipes.planning.forecast import Forecast, host_bytes
from recipes.planning.grouping import grouping_problems, usable_context_sizes
from recipes.planning.hardware import described_machine
from recipes.planning.layout import asked_layout, choose_layout, choose_quantizer
from recipes.planning.machine import Machine
from recipes.planning.placement import choose_placement
from recipes.planning.precision import choose_precision
from recipes.planning.suggestions import Suggestion, possible_changes, suggest
from recipes.planning.workload import Workload
from recipes.system.memory import free_host_bytes

if TYPE_CHECKING:
    from recipes.planning.memory import MemoryModel


@dataclass(frozen=True)
class Planner:
    """Plans one config on one machine: first an `outline` without the model, and then the whole `plan`."""

    recipe: Recipe
    config: Config
    machine: Machine
    launcher: Launcher | None = None
    plugins: Mapping[str, Plugin] = field(default_factory=dict)

    def outline(self, model_type: str = "", stored_in: str | None = None) -> Plan:
        """Return the plan as far as it can be made without estimating memory. Its devices are final.

        This does not import torch. `stored_in` names the quantization that the model's files have already, if any.
        """
        config = self.config
        launcher = self.launcher
        asked = self._asked_layout()
        quantizer = choose_quantizer(config, self._quantizers, stored_in)
        placement = choose_placement(config, asked, self.machine, launcher)
        layout = choose_layout(asked, placement, launcher, self._layouts)
        offload = config.parallel.offload or bool(launcher and launcher.offload and layout.value.shards_optimizer)
        precision = self._checked_precision(placement, layout.value, quantizer.value, offload, model_type)

        context = _one_if_auto(config.parallel.context)
        local_ranks = launcher.local_world_size if launcher else placement.world_size
        return Plan(
            placement=placement,
            parallel=Choice(layout.value.name, layout.reason),
            precision=precision,
            quantization=Choice(quantizer.value.name, quantizer.reason),
            micro_batch_limit=largest_limit(config, placement, context),
            offload=offload,
            layout_is_asked=asked is not None,
            local_ranks=local_ranks,
            machine=self.machine,
            layout=layout.value,
            quantizer=quantizer.value,
            context=context,
            replicas=_one_if_auto(config.parallel.replicas),
        )

    def plan(self, shape: Any, workload: Workload) -> Forecast:
        """Return the whole plan and its memory, for the model whose transformers config is `shape`.

        Ranks that a launcher has started must call this together, and all come to the same plan.
        """
        from recipes.planning.memory import MemoryModel  # imports torch

        outline = replace(self._outline_for(shape), heaviest_rows=workload.rows)
        capacity = min(from_all_ranks(device_capacity(outline)))
        nodes = _count_equal_nodes(outline)
        try:
            model = MemoryModel(self.recipe, shape, trusted=self.config.model.trust_remote_code)
            fit = self._find_fit(model, outline, workload, capacity, nodes)
        except UserError:
            raise
        except Exception as error:  # a model's own code runs here, and may need values or kernels
            why = f"its layers do not run without weights: {first_line(error)}"
            return Forecast(
                self.config, replace(outline, micro_batch_limit=cautious_limit(outline), memory=Choice(None, why))
            )

        suggestions = []
        if not fit.fits:
            suggestions = self._suggestions(model, fit.plan, workload)
        return Forecast(
            self.config,
            replace(fit.plan, memory=Choice(fit.memory, f"of {capacity / GIB:.1f} free")),
            capacity=capacity,
            steps=workload.steps,
            parameters=model.parameters,
            largest_micro_batch=model.largest_micro_batch(self.config, fit.plan, workload),
            would_fit=functools.partial(self._would_fit, model, self.config),
            suggestions=tuple(suggestions),
        )

    @functools.cached_property
    def _layouts(self) -> dict[str, ParallelLayout]:
        return provided(ParallelLayout, self.plugins.values())

    @functools.cached_property
    def _quantizers(self) -> dict[str, Quantizer]:
        return provided(Quantizer, self.plugins.values())

    def _asked_layout(self) -> ParallelLayout | None:
        """Return the layout that the user has named, or has implied by setting `parallel.replicas`."""
        asked = asked_layout(self.config, self.launcher, self._layouts)
        if asked is None and self.config.parallel.replicas not in ("auto", 1):
            return next((layout for layout in self._layouts.values() if layout.replicates), None)
        return asked

    def _checked_precision(
        self, placement: Placement, layout: ParallelLayout, quantizer: Quantizer, offload: bool, model_type: str
    ) -> Choice[Precision]:
        """Choose the precision, and raise one UserError with every conflict between it and the other choices."""
        problems = Problems()
        precision = None
        precision_name = None
        with problems.collecting():
            precision = choose_precision(self.config, self.machine, placement, self.launcher, model_type)
            precision_name = precision.value

        problems.add(layout.problems(self.config, quantizer, precision_name, offload))
        if self.config.precision == "fp8":
            problems.add(_fp8_problems(layout, quantizer))
        problems.add(grouping_problems(self.config, layout, placement.world_size))
        problems.raise_if_any()
        assert precision
        return precision

    def _outline_for(self, shape: Any) -> Plan:
        """Return the outline for the model whose transformers config is `shape`."""
        return self.outline(shape.get_text_config().model_type, quantizer_of(stored_quantization(shape)))

    def _find_fit(self, model: MemoryModel, outline: Plan, workload: Workload, capacity: float, nodes: int = 1) -> Fit:
        """Return the first candidate plan that fits a device with `capacity` free bytes.

        If none fits, return the leanest of those that split rows no further than the outline does.
        """
        first_tried = None
        leanest = None
        for candidate in self._candidates(model, outline, workload, nodes):
            fit = fit_micro_batch(model, self.config, candidate, workload, capacity)
            fit = replace(fit, plan=replace(fit.plan, parallel=_explain_layout(fit, outline, first_tried)))
            if fit.fits:
                return fit
            if first_tried is None:
                first_tried = fit
            if candidate.context == outline.context:
                leanest = fit
        assert leanest
        return leanest

    def _candidates(self, model: MemoryModel, outline: Plan, workload: Workload, nodes: int) -> Iterator[Plan]:
        """Yield the plans that the settings leave open, in the order in which they are preferred.

        Sharding comes before tiling the MLPs, and tiling before splitting rows over ranks. Sharding within each of
        several `nodes` comes before sharding across them.
        """
        contexts = usable_context_sizes(self.config, model.meta_model, outline, workload)
        tilings = [False]
        if self._can_tile_mlps(model, outline, workload):
            tilings.append(True)
        layouts = self._candidate_layouts(outline)
        may_replicate = nodes > 1 and self.config.parallel.replicas == "auto"

        for context in contexts:
            for tiles_mlp in tilings:
                for layout in layouts:
                    candidate = replace(outline, context=context, tiles_mlp=tiles_mlp, layout=layout)
                    if may_replicate and layout.replicates:
                        yield replace(candidate, replicas=nodes)
                    yield candidate

    def _can_tile_mlps(self, model: MemoryModel, outline: Plan, workload: Workload) -> bool:
        """Return whether the fast path may compute the MLPs in tiles, and a row is long enough for that to help."""
        if not self.config.chooses_checkpoints or self.config.speed != "auto" or outline.layout.gathers_on_call:
            return False
        return workload.longest > MLP_TILE and bool(dense_mlps(model.meta_model))

    def _candidate_layouts(self, outline: Plan) -> list[ParallelLayout]:
        """Return the outline's layout and, under `parallel=auto`, the layout for a model that is too large for it."""
        fallback = self._layouts.get(outline.layout.if_too_large or "")
        if fallback is None or fallback.plugin not in self.plugins or outline.layout_is_asked:
            return [outline.layout]
        if any(fallback.problems(self.config, outline.quantizer, None, outline.offload)):
            return [outline.layout]
        return [outline.layout, fallback]

    def _suggestions(self, model: MemoryModel, plan: Plan, workload: Workload) -> list[Suggestion]:
        """Return the smallest changes to the config with which a plan that does not fit would fit."""
        families = possible_changes(
            self.config,
            plan,
            workload,
            layouts=self._layouts.values(),
            quantizers=self._quantizers.values(),
            targets_without_experts=model.targets_without_experts(self.config, workload),
        )
        return suggest(self.config, workload, families, fits=functools.partial(self._would_fit, model))

    def _would_fit(self, model: MemoryModel, config: Config, workload: Workload) -> bool:
        """Return whether a run with another config or workload would fit, if it were started without a launcher."""
        is_this_machine = config.hardware == "auto"
        machine = self.machine if is_this_machine else described_machine(config)
        planner = replace(self, config=config, machine=machine, launcher=None)
        outline = planner._outline_for(model.config)
        try:
            fit = planner._find_fit(model, outline, workload, device_capacity(outline))
        except UserError:  # such rows cannot be split as asked
            return False

        if fit.fits and is_this_machine:
            return host_bytes(fit.plan, fit.memory) <= free_host_bytes()
        return fit.fits


def _one_if_auto(count: int | str) -> int:
    if isinstance(count, int):
        return count
    return 1


def _count_equal_nodes(outline: Plan) -> int:
    """Return the number of nodes if each has the same number of ranks and more than one, and otherwise 1.

    All ranks must call this together.
    """
    ranks_per_node = set(from_all_ranks(outline.local_ranks))
    if len(ranks_per_node) == 1 and outline.local_ranks > 1:
        return outline.placement.world_size // outline.local_ranks
    return 1


def _explain_layout(fit: Fit, outline: Plan, first_tried: Fit | None) -> Choice[str]:
    """Return the name of the fit's layout, with the reasons why it was kept or differs from the outline's.

    `first_tried` is the first candidate, which did not fit. It is None if `fit` is itself the first.
    """
    plan = fit.plan
    if first_tried and plan.layout != outline.layout:
        gib = first_tried.memory.total / GIB
        reasons = [f"a whole copy on each rank, as under {outline.layout.name}, would take {gib:.1f} GiB"]
    elif fit.fits and plan.layout.if_too_large and not plan.layout_is_asked:
        reasons = ["a whole copy of the model fits on each rank"]
    else:
        reasons = [outline.parallel.reason]

    if plan.replicas != outline.replicas:
        reasons.append("each node can hold the shards")
    if plan.context != outline.context:
        reasons.append("the longest row fits no single rank")
    return Choice(plan.layout.name, "; ".join(reasons))


def _fp8_problems(layout: ParallelLayout, quantizer: Quantizer) -> Iterator[str]:
    """Yield a message for each setting that rules out the fused LoRA layer, which `precision=fp8` needs."""
    settings = []
    if not quantizer.is_fusable:
        settings.append(f"quantization={quantizer.name}")
    if layout.gathers_on_call:
        settings.append(f"parallel={layout.name}")
    for setting in settings:
        yield f"precision=fp8 is for the frozen matmuls of the fused LoRA layer, so not for {setting}. Use bf16."
