"""Puts the parts in place for one run, checks them, and sizes the micro-batches for those that are on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from plugins.fast.attention import check_efficient, check_flash, needs_efficient, take_over_attention
from plugins.fast.check import SelfCheck
from plugins.fast.checkpointing import Checkpointing
from plugins.fast.context import Context
from plugins.fast.fused import fuse_elementwise
from plugins.fast.lora import fuse_lora
from plugins.fast.memory_budget import activation_budget, keep_freed_memory
from plugins.fast.padding_free import PaddingFree, backbone_of, decoder_layers
from plugins.fast.parts import NEEDS, SITUATIONAL, DoesNotApply, Part, Parts
from plugins.fast.recurrent import keep_rows_apart
from plugins.fast.tiles import tile_mlps
from plugins.fast.walks import quicken_walks
from plugins.precision import compute_dtype
from recipes.compat.models import causal_model, has_sinks
from recipes.core.errors import RunError, UserError
from recipes.core.run import FastPathReport, Run
from recipes.distributed.group import from_all_ranks
from recipes.models.mixers import mixers_of
from recipes.models.towers import attends_both_ways
from recipes.terminal.console import say

_SMALL_MICRO_BATCH = 2048  # the most that is worth joining under one mask, which grows with its square
_OF_CONTEXT = (Part.PADDING_FREE, Part.ATTENTION, Part.CONTEXT)


class FastPath:
    def __init__(self, trainer: Any, run: Run, wanted: list[Part], unwanted: dict[Part, str]) -> None:
        self._context = Context(run.plan.context, trainer.args.device) if run.plan.context > 1 else None
        uses = {
            Part.EFFICIENT: needs_efficient(trainer.args.device, compute_dtype(run)),
            Part.RECURRENT: mixers_of(causal_model(trainer.model)),
            Part.TILES: run.plan.tiles_mlp,
            Part.CONTEXT: self._context,
        }
        foreign = {part for part in SITUATIONAL if not uses[part]}
        wanted = [part for part in wanted if part not in foreign]
        self._trainer, self._run = trainer, run
        self._unwanted = {part: reason for part, reason in unwanted.items() if part not in foreign}
        self._config = causal_model(trainer.model).config.get_text_config()
        self._has_sinks = has_sinks(trainer.model)
        self.on: Parts = set()
        self.off: dict[Part, str] = {}
        for part in sorted(wanted, key=lambda part: part != Part.KERNELS):  # fused LoRA falls back on their MLP
            try:
                if reason_of_recipe := run.recipe.without.get(part):
                    raise DoesNotApply(reason_of_recipe)
                if NEEDS.get(part) in self.off:
                    raise DoesNotApply(f"it needs {NEEDS[part]}")
                self._put_in_place(part)
            except DoesNotApply as reason:
                self.off[part] = str(reason)
        self._placed = [part for part in wanted if part not in self.off]

    def start(self, *, chooses_checkpoints: bool) -> None:
        """Once the model can run."""
        trainer, run = self._trainer, self._run
        faults = SelfCheck(trainer, run, self.on, self._context).turn_on(self._placed)
        self.off |= faults
        if Part.FP8 in self.off:
            raise RunError(f"precision=fp8 cannot run here: {self.off[Part.FP8]}. Use precision=bf16.")
        if Part.CONTEXT in self.off:
            causes = "; ".join(f"{part}: {self.off[part]}" for part in _OF_CONTEXT if part in self.off)
            raise UserError(f"this model's rows cannot be split over ranks ({causes}). Set parallel.context=1.")
        if Part.PADDING_FREE not in self.on and "seq_lengths" in run.data.train.column_names:
            raise UserError(
                f"a {self._config.model_type} model lets packed rows see each other. Set train.packing=false."
            )
        if run.config.speed == "off":
            self.on.clear()
            self.off = dict.fromkeys(self._placed, "speed=off")
            return
        self._size_micro_batches()
        if not run.plan.uses_deepspeed:  # whose engine has walks of its own
            quicken_walks(trainer.model_wrapped)
        if run.plan.placement.kind == "cpu":
            keep_freed_memory()
        if chooses_checkpoints:
            self._fit_into_memory()
        said = ", ".join(part for part in Part if part in self.on) or "none"
        say(f"Fast path: {said}.")
        for part, reason in self.off.items():
            if NEEDS.get(part) not in self.off:
                say(f"  without {part}: {reason}. The result is the same.", "dim")

    def report(self) -> FastPathReport:
        reasons = self._unwanted | self.off
        on, off = (part for part in Part if part in self.on), (part for part in Part if part in reasons)
        return {"on": [part.value for part in on], "off": {part.value: reasons[part] for part in off}}

    def _put_in_place(self, part: Part) -> None:
        trainer, run, model = self._trainer, self._run, self._trainer.model
        models = [trainer.accelerator.unwrap_model(one) for one in (model, getattr(trainer, "ref_model", None)) if one]
        if part in (Part.LORA, Part.KERNELS) and run.plan.layout.gathers_on_call:
            raise DoesNotApply(f"parallel={run.plan.layout.name} gathers a weight only when its own module is called")
        is_packed = "seq_lengths" in run.data.train.column_names
        if part == Part.PADDING_FREE and trainer.args.neftune_noise_alpha and not is_packed:
            raise DoesNotApply("NEFTune scales its noise by the length of the micro-batch")
        if part == Part.SHARED and run.model.has_router:
            raise DoesNotApply("the router's loss counts every token of every row")
        if (vision := run.data.vision) and part == Part.SHARED:
            raise DoesNotApply("rows that begin with the same tokens may have different images")
        if part == Part.PADDING_FREE and vision and attends_both_ways(model, types_tokens=vision.types_tokens):
            raise DoesNotApply("an image's tokens attend to each other in both directions")
        place: dict[Part, Callable[[], object]] = {
            Part.PADDING_FREE: lambda: list(map(self._join_rows, models)),
            Part.ATTENTION: lambda: list(map(take_over_attention, map(causal_model, models))),
            Part.FLASH: lambda: check_flash(self._config, trainer.args.device, compute_dtype(run)),
            Part.EFFICIENT: lambda: check_efficient(self._config, has_sinks=self._has_sinks),
            Part.LORA: lambda: fuse_lora(model, self.on, compute_dtype(run)),
            Part.TILES: lambda: tile_mlps(model, self.on),
            Part.KERNELS: lambda: fuse_elementwise(model, self.on),
        }
        place.get(part, lambda: None)()

    def _join_rows(self, model: Any) -> None:
        """Under `speed=off` nothing of ours stays on, so the check must see the model's own way with packed rows."""
        mixers = mixers_of(causal_model(model)) if self._run.config.speed == "auto" else []
        keep_rows_apart(mixers, self.on, calls_once=self._run.plan.layout.gathers_on_call)
        PaddingFree(model, self.on, self._run.model.max_positions, self._context, has_mixers=bool(mixers))

    def _size_micro_batches(self) -> None:
        trainer, limit = self._trainer, self._trainer.pass_limit
        limit.form = "shared" if Part.SHARED in self.on else "flat" if Part.PADDING_FREE in self.on else "padded"
        if Part.PADDING_FREE not in self.on and getattr(trainer.data_collator, "padding_free", False):
            trainer.data_collator.padding_free = False
        if Part.PADDING_FREE in self.on and Part.ATTENTION not in self.on:
            limit.tokens = min(filter(None, (limit.tokens, self._run.model.max_positions, _SMALL_MICRO_BATCH)))
        takes_logits = trainer.label_smoother or trainer.compute_loss_func or trainer.loss_terms
        if limit.tokens and (takes_logits or self._run.recipe.memory(self._run.config, self._run.plan).logits):
            limit.tokens = min(limit.tokens, _SMALL_MICRO_BATCH)

    def _fit_into_memory(self) -> None:
        trainer, backbone = self._trainer, backbone_of(self._trainer.model)
        if not (layers := decoder_layers(trainer.model)):  # they cannot be chosen one by one
            if backbone.supports_gradient_checkpointing:
                trainer.model.activation_checkpointing_enable()
            return
        stages = self._run.plan.placement.stages
        devices = [torch.device("cuda", stage) for stage in range(stages)] if stages > 1 else [trainer.args.device]
        budgets = {device: activation_budget(trainer, self._run.plan, device) for device in devices}
        if self._context:  # a layer that is computed again talks again, so all ranks must choose the same ones
            budgets = {device: min(from_all_ranks(budget)) for device, budget in budgets.items()}
        trainer.when_short_of_memory.append(Checkpointing(layers, budgets, self._attention_span).halve_budget)

    def _attention_span(self, states: torch.Tensor, named: dict[str, Any]) -> int:
        if (layout := named.get("varlen")) is None:
            return states.shape[1]
        keeps_scores = getattr(self._config, "attn_logit_softcapping", None)
        keeps_masks = self._has_sinks and Part.FLASH not in self.on
        return max(layout.key_lengths) if keeps_scores or keeps_masks else 1
