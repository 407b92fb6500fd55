"""Takes readings of a model in which a fault stands out from rounding.

Through a whole trained model, 16-bit rounding grows until it is as large as a wrong formula's error. So here every
layer gets the embeddings as its input, and is read on its own, forward and backward.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from plugins.fast.context import Context
from plugins.fast.lora import fusable_layers
from plugins.fast.padding_free import backbone_of, decoder_layers
from plugins.fast.parts import Part, Parts
from plugins.fast.varlen import Varlen
from recipes.compat.models import causal_model, local_part
from recipes.core.run import NO_LOSS, Run
from recipes.images.vision import Vision
from recipes.models.experts import callable_experts

Readings = dict[str, list[Tensor]]

_TEXT = (
    "The ferry left the harbour an hour before dawn, and most of its passengers slept until the island came into "
    "view. Only a child stayed awake, counting gulls, while her father read yesterday's paper by a small lamp."
)
_TOKENS = 34
_WINDOW = 4
_MOST_WEIGHTS, _LARGEST_WEIGHT = 64, 1 << 22  # of those whose gradients are read


class Probe:
    def __init__(self, trainer: Any, run: Run, on: Parts, context: Context | None = None) -> None:
        self._trainer, self._model, self._on, self._context = trainer, trainer.model, on, context
        self._layers = decoder_layers(self._model)
        self._rows, self._vision = _rows(run.data.tokenizer, run.data.vision), run.data.vision
        # A backward pass outside a step would upset a sharded layout's bookkeeping.
        self._goes_back = not run.plan.layout.shards_optimizer

    @contextmanager
    def prepared(self) -> Iterator[None]:
        self._model.eval()
        one_look = _one_look(backbone_of(self._model)) if self._vision else nullcontext()
        with _strong_adapter(self._model), _narrow_window(causal_model(self._model)), _frugal(self._model), one_look:
            yield

    def read(self, parts: Parts, nudge: float = 0.0) -> Readings:
        """`nudge` is how far each layer's input is moved, relative to its size."""
        with torch.set_grad_enabled(self._goes_back):
            log_probs, updates, gains = self._forward(self._rows, parts, nudge)
            updates = [update[self._rows != NO_LOSS] for update in updates]
            readings = {"the layers' outputs": updates, "the log-probabilities": [log_probs]}
            if self._goes_back:
                # Each layer counts alike, and any direction serves.
                total = log_probs.mean() + sum((one * _normal(one.shape)).sum() / len(one) for one in updates)
                trained = [weight for weight in self._model.parameters() if weight.requires_grad]
                weights = [weight for weight in trained if weight.numel() < _LARGEST_WEIGHT][:_MOST_WEIGHTS]
                gains = [gain for gain in gains if gain.requires_grad]  # a model may run layers without gradients
                found = torch.autograd.grad(total, [*gains, *weights], allow_unused=True, materialize_grads=True)
                if context := self._splitting(parts):  # as DDP would average them
                    found = [context.summed(one) / context.size for one in found]
                readings["the inputs' gradients"] = list(found[: len(gains)])
                readings["the weights' gradients"] = list(found[len(gains) :])
        return {name: [one.detach().float().cpu() for one in tensors] for name, tensors in readings.items()}

    def leak(self, parts: Parts) -> float:
        """How far the other rows move when the first one changes, against its own move."""
        changed, is_real = self._rows.clone(), self._rows != NO_LOSS
        changed[0] = changed[0].flip(0)
        with torch.no_grad():
            both = (torch.stack(self._forward(rows, parts, 0.0)[1], 2) for rows in (self._rows, changed))
        moves = torch.sub(*both).flatten(2).norm(dim=2) * is_real
        return (moves[1:].norm() / moves[0].norm()).item()

    def _splitting(self, parts: Parts) -> Context | None:
        return self._context if Part.CONTEXT in parts else None

    def _forward(self, rows: Tensor, parts: Parts, nudge: float) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The log-probabilities; what each layer added, in the rows' shape; and the gains on the layers' inputs."""
        self._on.clear()
        self._on.update(parts)
        taps, is_real = _Taps(nudge), rows != NO_LOSS
        batch = {"input_ids": rows * is_real, "attention_mask": is_real.long(), "labels": rows}
        if self._vision:
            batch |= self._vision.inputs(batch["input_ids"], [self._vision.probe])
            batch["labels"] = rows.masked_fill(rows == self._vision.feature_id, NO_LOSS)
        with ExitStack() as hooks, self._trainer.accelerator.autocast():
            hooks.enter_context(self._model.get_input_embeddings().register_forward_hook(taps.after_embedding))
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(taps.before_layer, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(taps.after_layer))
            batch = {name: tensor.to(self._trainer.args.device) for name, tensor in batch.items()}
            output = self._model(**batch, use_cache=False, fused_lm_head=True)
        places = torch.arange(rows.numel()).view(rows.shape)
        if taps.is_padding_free:
            starts = (torch.arange(rows.shape[1]) == 0).expand(rows.shape)
            places = Varlen(rows, starts, is_real, shares=Part.SHARED in parts).places
        updates = map(context.joined, taps.updates) if (context := self._splitting(parts)) else taps.updates
        updates = [one.flatten(0, -2).cpu()[places] for one in updates]
        if not updates:  # a model that does not say what its layers are is read as a whole
            updates = [nn.functional.pad(output.log_probs, (1, 0))[..., None].cpu()]
        return output.log_probs[output.label_mask].float().cpu(), updates, taps.gains


class _Taps:
    """Hooks that note what each layer adds, and hand the next layer the input that this one had."""

    def __init__(self, nudge: float) -> None:
        self._nudge = nudge
        self.updates: list[Tensor] = []
        # An input's gradient has the layout of the micro-batch. That of a gain for each of its channels has none.
        self.gains: list[Tensor] = []
        self.is_padding_free = False

    def after_embedding(self, module: nn.Module, arguments: Any, states: Tensor) -> Tensor:
        self.is_padding_free = len(states) == 1
        return self._gained(states)

    def before_layer(self, layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._passed_by = arguments[0] if arguments else named["hidden_states"]
        self._input = self._gained(self._passed_by.detach())
        return ((self._input, *arguments[1:]), named) if arguments else ((), named | {"hidden_states": self._input})

    def after_layer(self, layer: nn.Module, arguments: Any, output: Any) -> Any:
        states = output if isinstance(output, Tensor) else output[0]
        self.updates.append(states.float() - self._input.to(states.device))
        passed_by = self._passed_by.to(states.device)
        return passed_by if isinstance(output, Tensor) else type(output)([passed_by, *output[1:]])

    def _gained(self, states: Tensor) -> Tensor:
        gain = 1 + self._nudge * _normal(states.shape[-1:], seed=len(self.gains))
        self.gains.append(gain.to(states.device).requires_grad_(torch.is_grad_enabled()))
        return (states * self.gains[-1]).to(states.dtype)


def _rows(tokenizer: Any, vision: Vision | None) -> Tensor:
    """Three of unequal length, two of which begin alike. They are the same for any data, and so is the verdict."""
    tokens = torch.tensor(list(itertools.islice(itertools.cycle(tokenizer(_TEXT)["input_ids"]), _TOKENS)))
    rows = [tokens[:16], torch.cat([tokens[:9], tokens[16:22]]), tokens[22:]]
    if vision:
        image = tokenizer.encode(vision.expanded(vision.placeholder, [vision.probe]), add_special_tokens=False)
        rows[2] = torch.cat([tokens[22:26], torch.tensor(image), tokens[26:]])
    return pad_sequence(rows, batch_first=True, padding_value=NO_LOSS)


@contextmanager
def _strong_adapter(model: nn.Module) -> Iterator[None]:
    """A new adapter is zero and a trained one small, which would hide a fault in its arithmetic."""
    weights = [(b.weight, layer.scaling[name]) for layer in fusable_layers(model) for name, b in layer.lora_B.items()]
    # What ZeRO-3 has gathered is a copy, which it drops after a micro-batch. Its adapter is never fused.
    own = [
        (local_part(weight.data), scale)
        for weight, scale in weights
        if weight.numel() and not hasattr(weight, "ds_tensor")
    ]
    originals = [weight.clone() for weight, _ in own]
    try:
        for number, (weight, scale) in enumerate(own):
            weight.copy_(_normal(weight.shape, seed=number) * 2 / (scale * math.sqrt(weight.shape[1])))
        yield
    finally:
        for (weight, _), original in zip(own, originals, strict=True):
            weight.copy_(original)


@contextmanager
def _narrow_window(model: Any) -> Iterator[None]:
    """A real model's sliding window is far longer than these rows."""
    config = model.config.get_text_config()
    real = getattr(config, "sliding_window", None)
    owners = [one for one in (config, *model.modules()) if real and vars(one).get("sliding_window") == real]
    try:
        for owner in owners:
            owner.sliding_window = _WINDOW
        yield
    finally:
        for owner in owners:
            owner.sliding_window = real


@contextmanager
def _frugal(model: nn.Module) -> Iterator[None]:
    """Experts that are unpacked or adapted keep a copy of their weights, and those of all layers would not fit."""
    with ExitStack() as undoing:
        for experts in callable_experts(model):
            undoing.callback(setattr, experts, "forward", experts.forward)
            experts.forward = functools.partial(checkpoint, experts.forward, use_reentrant=False)
        yield


@contextmanager
def _one_look(backbone: Any) -> Iterator[None]:
    """No part touches the tower, so the image goes through it once."""
    usual, seen = backbone.get_image_features, list[Any]()

    def features(*arguments: Any, **named: Any) -> Any:
        with torch.no_grad():
            seen[:] = seen or [usual(*arguments, **named)]
        return seen[0]

    backbone.get_image_features = features
    try:
        yield
    finally:
        del backbone.get_image_features


def _normal(shape: torch.Size, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
