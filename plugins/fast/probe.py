"""Takes readings of a model in which a fault stands out from rounding.

Through a whole trained model, 16-bit rounding grows until it is as large as a wrong formula's error. So here every
layer gets the embeddings as its input, and is read on its own, forward and backward.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from plugins.fast.context import ContextGroup
from plugins.fast.lora import fusable_layers
from plugins.fast.padding_free import backbone_of, decoder_layers
from plugins.fast.parts import Part, Parts
from plugins.fast.varlen import Varlen
from recipes.compat.models import causal_model, local_shard
from recipes.compat.patching import replaced
from recipes.core.run import NO_LOSS
from recipes.core.trainer import RankState
from recipes.images.vision import Vision
from recipes.models.experts import callable_experts

Readings = dict[str, list[Tensor]]  # by the words that name them in a message

_TEXT = (
    "The ferry left the harbour an hour before dawn, and most of its passengers slept until the island came into "
    "view. Only a child stayed awake, counting gulls, while her father read yesterday's paper by a small lamp."
)
_TOKENS = 34
_WINDOW = 4
# Of the weights whose gradients are read.
_MOST_WEIGHTS = 64
_LARGEST_WEIGHT = 1 << 22


class _ForwardPass(NamedTuple):
    log_probs: Tensor  # of the tokens with loss
    updates: list[Tensor]  # what each layer added to its input, in the shape of the padded rows
    gains: list[Tensor]  # the factors on each layer's input channels, whose gradients stand for the inputs'


class Probe:
    """Runs three fixed rows through a rank's model, with chosen parts of the fast path on."""

    def __init__(self, rank: RankState, on: Parts, context: ContextGroup | None = None) -> None:
        self._rank = rank
        self._model = rank.model
        self._on = on
        self._context = context
        self._layers = decoder_layers(rank.model)
        self._vision = rank.run.data.vision
        self._rows = _probe_rows(rank.run.data.tokenizer, self._vision)
        # A backward pass outside a step would upset a sharded layout's bookkeeping.
        self._goes_back = not rank.run.plan.layout.shards_optimizer

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Change the model, until the block ends, so that faults show in short rows and the readings stay cheap."""
        self._model.eval()
        with ExitStack() as stack:
            stack.enter_context(_strong_adapter(self._model))
            stack.enter_context(_narrow_window(causal_model(self._model)))
            stack.enter_context(_checkpointed_experts(self._model))
            if self._vision:
                stack.enter_context(_cached_image_features(backbone_of(self._model)))
            yield

    def read(self, parts: Parts, nudge: float = 0.0) -> Readings:
        """Return each layer's output, the log-probabilities and some gradients, with these parts on.

        `nudge` is how far each layer's input is moved, relative to its size.
        """
        with torch.set_grad_enabled(self._goes_back):
            forward = self._forward(self._rows, parts, nudge)
            updates = [update[self._rows != NO_LOSS] for update in forward.updates]
            readings = {"the layers' outputs": updates, "the log-probabilities": [forward.log_probs]}
            if self._goes_back:
                # Each layer counts alike, and any direction serves.
                of_layers = sum((update * _normal(update.shape)).sum() / len(update) for update in updates)
                readings |= self._gradients(forward.log_probs.mean() + of_layers, forward.gains, parts)
        return {name: [tensor.detach().float().cpu() for tensor in tensors] for name, tensors in readings.items()}

    def leak(self, parts: Parts) -> float:
        """Return how far the other rows' outputs move when the first row changes, relative to that row's own move."""
        changed = self._rows.clone()
        changed[0] = changed[0].flip(0)
        with torch.no_grad():
            before = torch.stack(self._forward(self._rows, parts, 0.0).updates, 2)
            after = torch.stack(self._forward(changed, parts, 0.0).updates, 2)
        moves = (before - after).flatten(2).norm(dim=2).masked_fill(self._rows == NO_LOSS, 0)
        return (moves[1:].norm() / moves[0].norm()).item()

    def _gradients(self, total: Tensor, gains: list[Tensor], parts: Parts) -> Readings:
        """Return the gradients of a number with respect to the layers' inputs and the first small trained weights."""
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        weights = [weight for weight in trained if weight.numel() < _LARGEST_WEIGHT][:_MOST_WEIGHTS]
        gains = [gain for gain in gains if gain.requires_grad]  # a model may run layers without gradients
        found = list(torch.autograd.grad(total, [*gains, *weights], allow_unused=True, materialize_grads=True))
        context = self._context_in_use(parts)
        if context:  # as DDP would average them
            found = [context.summed(gradient) / context.size for gradient in found]
        return {"the inputs' gradients": found[: len(gains)], "the weights' gradients": found[len(gains) :]}

    def _context_in_use(self, parts: Parts) -> ContextGroup | None:
        """Return the group of ranks that share each row, if these parts split rows."""
        return self._context if Part.CONTEXT in parts else None

    def _forward(self, rows: Tensor, parts: Parts, nudge: float) -> _ForwardPass:
        """Run padded rows through the model with only these parts on, and with each layer given the embeddings."""
        self._on.clear()
        self._on.update(parts)
        taps = _Taps(nudge)
        with ExitStack() as hooks, self._rank.autocast():
            hooks.enter_context(self._model.get_input_embeddings().register_forward_hook(taps.after_embedding))
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(taps.before_layer, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(taps.after_layer))
            output = self._model(**self._batch(rows), use_cache=False, fused_lm_head=True)

        updates = taps.updates
        context = self._context_in_use(parts)
        if context:
            updates = [context.joined(update) for update in updates]
        if taps.is_padding_free:
            starts = (torch.arange(rows.shape[1]) == 0).expand(rows.shape)
            places = Varlen(rows, starts, rows != NO_LOSS, shares=Part.SHARED in parts).places
        else:
            places = torch.arange(rows.numel()).view(rows.shape)
        updates = [update.flatten(0, -2).cpu()[places] for update in updates]
        if not updates:  # a model that does not say what its layers are is read as a whole
            updates = [nn.functional.pad(output.log_probs, (1, 0))[..., None].cpu()]
        return _ForwardPass(output.log_probs[output.label_mask].float().cpu(), updates, taps.gains)

    def _batch(self, rows: Tensor) -> dict[str, Tensor]:
        """Return the model's inputs, on its device, for rows that are padded with `NO_LOSS`."""
        is_padding = rows == NO_LOSS
        batch = {"input_ids": rows.masked_fill(is_padding, 0), "attention_mask": (~is_padding).long(), "labels": rows}
        if self._vision:
            batch |= self._vision.inputs(batch["input_ids"], [self._vision.probe])
            batch["labels"] = rows.masked_fill(rows == self._vision.feature_id, NO_LOSS)
        return {name: tensor.to(self._rank.device) for name, tensor in batch.items()}


class _Taps:
    """Hooks that note what each layer adds, and hand the next layer the input that this one had."""

    def __init__(self, nudge: float) -> None:
        self._nudge = nudge
        self.updates: list[Tensor] = []
        # An input's gradient has the layout of the micro-batch. That of a gain for each of its channels has none.
        self.gains: list[Tensor] = []
        self.is_padding_free = False

    def after_embedding(self, module: nn.Module, arguments: Any, states: Tensor) -> Tensor:
        """Note whether the rows have been joined into one, and return the embeddings times a gain."""
        self.is_padding_free = len(states) == 1
        return self._with_gain(states)

    def before_layer(self, layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Keep the states that reach a layer, and give the layer a detached copy of them times a gain."""
        self._incoming = arguments[0] if arguments else named["hidden_states"]
        self._input = self._with_gain(self._incoming.detach())
        if arguments:
            return (self._input, *arguments[1:]), named
        return (), named | {"hidden_states": self._input}

    def after_layer(self, layer: nn.Module, arguments: Any, output: Any) -> Any:
        """Note what a layer added to its input, and return the states that reached it in place of its output."""
        states = output if isinstance(output, Tensor) else output[0]
        self.updates.append(states.float() - self._input.to(states.device))
        incoming = self._incoming.to(states.device)
        if isinstance(output, Tensor):
            return incoming
        return type(output)([incoming, *output[1:]])

    def _with_gain(self, states: Tensor) -> Tensor:
        """Return the states with each channel multiplied by a new factor near 1, and keep the factors in `gains`."""
        gain = 1 + self._nudge * _normal(states.shape[-1:], seed=len(self.gains))
        gain = gain.to(states.device).requires_grad_(torch.is_grad_enabled())
        self.gains.append(gain)
        return (states * gain).to(states.dtype)


def _probe_rows(tokenizer: Any, vision: Vision | None) -> Tensor:
    """Return three rows of unequal length, two of which begin alike, padded with `NO_LOSS`.

    They are the same for any data, and so is the verdict. For a run with images, the third row has one.
    """
    tokens = torch.tensor(list(itertools.islice(itertools.cycle(tokenizer(_TEXT)["input_ids"]), _TOKENS)))
    rows = [tokens[:16], torch.cat([tokens[:9], tokens[16:22]]), tokens[22:]]
    if vision:
        image = tokenizer.encode(
            vision.expand_image_tokens(vision.placeholder, [vision.probe]), add_special_tokens=False
        )
        rows[2] = torch.cat([tokens[22:26], torch.tensor(image), tokens[26:]])
    return pad_sequence(rows, batch_first=True, padding_value=NO_LOSS)


@contextmanager
def _strong_adapter(model: nn.Module) -> Iterator[None]:
    """Fill the adapter with large random values until the block ends.

    A new adapter is zero and a trained one small, which would hide a fault in its arithmetic.
    """
    weights = []  # this rank's part of each B matrix, with its scale
    for layer in fusable_layers(model):
        for name, matrix in layer.lora_B.items():
            # What ZeRO-3 has gathered is a copy, which it drops after a micro-batch. Its adapter is never fused.
            if matrix.weight.numel() and not hasattr(matrix.weight, "ds_tensor"):
                weights.append((local_shard(matrix.weight.data), layer.scaling[name]))

    originals = [weight.clone() for weight, _ in weights]
    try:
        for number, (weight, scale) in enumerate(weights):
            weight.copy_(_normal(weight.shape, seed=number) * 2 / (scale * math.sqrt(weight.shape[1])))
        yield
    finally:
        for (weight, _), original in zip(weights, originals, strict=True):
            weight.copy_(original)


@contextmanager
def _narrow_window(model: Any) -> Iterator[None]:
    """Shorten the model's sliding window until the block ends, since a real one is far longer than the probe's rows."""
    config = model.config.get_text_config()
    real = getattr(config, "sliding_window", None)
    with ExitStack() as stack:
        for owner in (config, *model.modules()):
            if real and vars(owner).get("sliding_window") == real:
                stack.enter_context(replaced(owner, "sliding_window", _WINDOW))
        yield


@contextmanager
def _checkpointed_experts(model: nn.Module) -> Iterator[None]:
    """Checkpoint the experts until the block ends.

    Experts that are unpacked or adapted keep a copy of their weights, and those of all layers would not fit.
    """
    with ExitStack() as stack:
        for experts in callable_experts(model):
            forward = functools.partial(checkpoint, experts.forward, use_reentrant=False)
            stack.enter_context(replaced(experts, "forward", forward))
        yield


def _cached_image_features(backbone: Any) -> AbstractContextManager[None]:
    """Have the probe's image go through the vision tower only once until the block ends. No part touches the tower."""
    compute_features = backbone.get_image_features
    cached: list[Any] = []

    def features(*arguments: Any, **named: Any) -> Any:
        if not cached:
            with torch.no_grad():
                cached.append(compute_features(*arguments, **named))
        return cached[0]

    return replaced(backbone, "get_image_features", features)


def _normal(shape: torch.Size, seed: int = 0) -> Tensor:
    """Return standard normal numbers that depend only on the shape and the seed."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
