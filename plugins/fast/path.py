"""Puts the parts in place for one run, checks them, and sizes the micro-batches for those that are on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from plugins.fast.attention import check_efficient, check_flash, needs_efficient, take_over_attention
from plugins.fast.check import SelfCheck
from plugins.fast.checkpointing import Checkpointing
from plugins.fast.context import ContextGroup
from plugins.fast.fused import fuse_elementwise
from plugins.fast.lora import fuse_lora
from plugins.fast.memory_budget import activation_budget
from plugins.fast.padding_free import PaddingFree, backbone_of, decoder_layers
from plugins.fast.parts import NEEDS, SITUATIONAL, DoesNotApply, Part, Parts
from plugins.fast.recurrent import keep_rows_apart
from plugins.fast.tiles import tile_mlps
from plugins.precision import compute_dtype
from recipes.compat.models import causal_model, has_sinks
from recipes.core.errors import RunError, UserError
from recipes.core.run import FastPathReport, MicroBatchLimit
from recipes.core.trainer import RankState
from recipes.distributed.group import from_all_ranks
from recipes.models.mixers import mixers_of
from recipes.models.towers import attends_both_ways
from recipes.terminal.console import say

_SMALL_MICRO_BATCH = 2048  # the most that is worth joining under one mask, which grows with its square
_OF_CONTEXT = (Part.PADDING_FREE, Part.ATTENTION, Part.CONTEXT)


class FastPath:
    """The parts of the fast path on one rank's model. A part that is in place does nothing until it is in `on`."""

    def __init__(
        self,
        rank: RankState,
        wanted: list[Part],
        unwanted: dict[Part, str],
        *,
        frozen_copies: Sequence[torch.nn.Module] = (),
        has_neftune: bool = False,
    ) -> None:
        """Put each wanted part in place that can serve this run, and note in `off` why any other cannot.

        `unwanted` has the reason for each part that the settings leave out. `frozen_copies` are reference models.
        """
        run = rank.run
        self._run = run
        self._model = rank.model
        self._models = [rank.model, *frozen_copies]
        self._device = rank.device
        self._has_neftune = has_neftune
        self._config = causal_model(rank.model).config.get_text_config()
        self._has_sinks = has_sinks(rank.model)
        self._context = ContextGroup(run.plan.context, rank.device) if run.plan.context > 1 else None
        self.on: Parts = set()
        self.off: dict[Part, str] = {}

        irrelevant = self._irrelevant_parts()
        wanted = [part for part in wanted if part not in irrelevant]
        self._unwanted = {part: reason for part, reason in unwanted.items() if part not in irrelevant}
        # The kernels come first, since fused LoRA falls back on their MLP.
        for part in sorted(wanted, key=lambda part: part != Part.KERNELS):
            try:
                self._check_applies(part)
                self._put_in_place(part)
            except DoesNotApply as reason:
                self.off[part] = str(reason)
        self._placed = [part for part in wanted if part not in self.off]

    def turn_on(self, rank: RankState) -> None:
        """Turn on the parts that agree with the plain path, once the model can run.

        Raises an error if the run cannot do without a part that does not agree. Under `speed=off` all stay off.
        """
        self.off |= SelfCheck(rank, self.on, self._context).turn_on(self._placed)
        if Part.FP8 in self.off:
            raise RunError(f"precision=fp8 cannot run here: {self.off[Part.FP8]}. Use precision=bf16.")
        if Part.CONTEXT in self.off:
            causes = "; ".join(f"{part}: {self.off[part]}" for part in _OF_CONTEXT if part in self.off)
            raise UserError(f"this model's rows cannot be split over ranks ({causes}). Set parallel.context=1.")
        if Part.PADDING_FREE not in self.on and self._run.data.is_packed:
            model_type = self._config.model_type
            raise UserError(f"a {model_type} model lets packed rows see each other. Set train.packing=false.")
        if self._run.config.speed == "off":
            self.on.clear()
            self.off = dict.fromkeys(self._placed, "speed=off")

    def size_micro_batches(self, limit: MicroBatchLimit, *, needs_logits: bool) -> None:
        """Change the limit so that it counts tokens as the parts that are on do, and lower it where they need that."""
        if Part.SHARED in self.on:
            limit.form = "shared"
        elif Part.PADDING_FREE in self.on:
            limit.form = "flat"
        else:
            limit.form = "padded"

        if Part.PADDING_FREE in self.on and Part.ATTENTION not in self.on:
            bounds = (limit.tokens, self._run.model.max_positions, _SMALL_MICRO_BATCH)
            limit.tokens = min(bound for bound in bounds if bound)
        if limit.tokens and needs_logits:
            limit.tokens = min(limit.tokens, _SMALL_MICRO_BATCH)

    def checkpoint_layers(self, rank: RankState) -> Checkpointing | None:
        """Checkpoint only the layers whose activations do not fit, and return the object that chooses them.

        A model that does not mark its layers has all of them checkpointed, and None is returned.
        """
        layers = decoder_layers(self._model)
        if not layers:
            if backbone_of(self._model).supports_gradient_checkpointing:
                self._model.activation_checkpointing_enable()
            return None
        budgets = {device: activation_budget(rank, device) for device in rank.devices}
        if self._context:  # a layer that is computed again talks again, so all ranks must choose the same ones
            budgets = {device: min(from_all_ranks(budget)) for device, budget in budgets.items()}
        return Checkpointing(layers, budgets, self._attention_span)

    def show(self) -> None:
        """Print the parts that are on, and why each other one is off, unless that is only for lack of another."""
        names = [part for part in Part if part in self.on]
        say(f"Fast path: {', '.join(names) or 'none'}.")
        for part, reason in self.off.items():
            if NEEDS.get(part) not in self.off:
                say(f"  without {part}: {reason}. The result is the same.", "dim")

    def report(self) -> FastPathReport:
        """Return the parts that are on, and why each other one is off, for the run's summary."""
        reasons = self._unwanted | self.off
        return {
            "on": [part.value for part in Part if part in self.on],
            "off": {part.value: reasons[part] for part in Part if part in reasons},
        }

    def _irrelevant_parts(self) -> set[Part]:
        """Return the parts that only some models or plans have a use for, and this run does not."""
        has_use = {
            Part.EFFICIENT: needs_efficient(self._device, compute_dtype(self._run)),
            Part.RECURRENT: mixers_of(causal_model(self._model)),
            Part.TILES: self._run.plan.tiles_mlp,
            Part.CONTEXT: self._context,
        }
        return {part for part in SITUATIONAL if not has_use[part]}

    def _check_applies(self, part: Part) -> None:
        """Raise `DoesNotApply` if the recipe, the layout, the model or the rows rule a part out."""
        run = self._run
        vision = run.data.vision
        if run.recipe.without.get(part):
            raise DoesNotApply(run.recipe.without[part])
        if NEEDS.get(part) in self.off:
            raise DoesNotApply(f"it needs {NEEDS[part]}")

        if part in (Part.LORA, Part.KERNELS) and run.plan.layout.gathers_on_call:
            raise DoesNotApply(f"parallel={run.plan.layout.name} gathers a weight only when its own module is called")
        if part == Part.SHARED:
            if run.model.has_router:
                raise DoesNotApply("the router's loss counts every token of every row")
            if vision:
                raise DoesNotApply("rows that begin with the same tokens may have different images")
        if part == Part.PADDING_FREE:
            if self._has_neftune and not run.data.is_packed:
                raise DoesNotApply("NEFTune scales its noise by the length of the micro-batch")
            if vision and attends_both_ways(self._model, types_tokens=vision.types_tokens):
                raise DoesNotApply("an image's tokens attend to each other in both directions")

    def _put_in_place(self, part: Part) -> None:
        """Install a part's hooks or functions, or raise `DoesNotApply`. Some parts are only a mode of another."""
        dtype = compute_dtype(self._run)
        match part:
            case Part.PADDING_FREE:
                for model in self._models:
                    self._join_rows(model)
            case Part.ATTENTION:
                for model in self._models:
                    take_over_attention(causal_model(model))
            case Part.FLASH:
                check_flash(self._config, self._device, dtype)
            case Part.EFFICIENT:
                check_efficient(self._config, has_sinks=self._has_sinks)
            case Part.LORA:
                fuse_lora(self._model, self.on, dtype)
            case Part.TILES:
                tile_mlps(self._model, self.on)
            case Part.KERNELS:
                fuse_elementwise(self._model, self.on)

    def _join_rows(self, model: torch.nn.Module) -> None:
        """Install the hooks that take a batch's padding out, and keep the joined rows apart in recurrent layers.

        Under `speed=off` nothing of ours stays on, so the check must see the model's own way with packed rows.
        """
        mixers = mixers_of(causal_model(model)) if self._run.config.speed == "auto" else []
        keep_rows_apart(mixers, self.on, calls_once=self._run.plan.layout.gathers_on_call)
        PaddingFree(model, self.on, self._run.model.max_positions, self._context, has_mixers=bool(mixers))

    def _attention_span(self, states: torch.Tensor, named: dict[str, Any]) -> int:
        """Return how many attention scores a layer keeps for each token, given its input and its keyword arguments.

        That is 1 where a fused kernel keeps none, and else the length of the longest row.
        """
        layout = named.get("varlen")
        if layout is None:
            return states.shape[1]
        keeps_scores = getattr(self._config, "attn_logit_softcapping", None)
        keeps_masks = self._has_sinks and Part.FLASH not in self.on
        if keeps_scores or keeps_masks:
            return max(layout.key_lengths)
        return 1
