"""The part of the memory model that does not depend on the rows: weights, gradients, optimizer state and buffers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from recipes.compat.models import stored_quantization
from recipes.core.config import Config
from recipes.core.run import Plan
from recipes.planning.skeleton import Skeleton, Weight
from recipes.planning.stand_ins import ComputeOptions
from recipes.planning.towers import VisionTowerSize

FP32_BYTES = 4
_HALF_PRECISION_BYTES = 2
_GATHERED_LAYERS = 3  # where weights are sharded: the current layer, the next, and the buffer that the next arrives in
_STACKS_PER_LAYER = 2  # of experts' weights

# How many values an optimizer keeps for each parameter, by a pattern in its name.
_MOMENTS = {r"sgd": 0, r"lomo|adalomo": 0, r"rmsprop|adagrad|lion": 1, r"ademamix": 3}
_MOMENTS_OF_ADAM = 2
_VALUES_PER_SCALE = 256  # in a quantized optimizer's state
_SMALLEST_QUANTIZED_STATE = 4096  # values


@dataclass
class ModelState:
    """What one device holds between steps, and what its layout adds during a step. Sizes are in bytes."""

    layers: int  # how many of the model's layers run on this device
    weights: float
    gradients: float
    optimizer: float
    buffers: float  # unpacked and gathered weights, and DDP's buckets
    on_host: float  # what the rank offloads to host memory, or holds there while it loads the model
    checkpoint: float  # on disk, for the whole model


def model_state(
    skeleton: Skeleton, config: Config, plan: Plan, compute: ComputeOptions, *, has_reference_copy: bool
) -> ModelState:
    """Return what the fullest device holds of the language model, after the plan's layout has sharded and offloaded it.

    `has_reference_copy` says that the method keeps a frozen copy of the weights that it trains.
    """
    layout = plan.layout
    optim = config.trainer_settings["optim"]
    sizes = _WeightSizes(skeleton, config, plan, compute)
    trained = [weight for weight in skeleton.weights if weight.is_trained]

    # Everything as it would be without sharding.
    values = sizes.total(skeleton.weights, lambda weight: sizes.stored(weight).values)
    scales = sizes.total(skeleton.weights, lambda weight: sizes.stored(weight).scales)
    trained_in_fp32 = FP32_BYTES * sizes.total(trained, lambda weight: weight.size)
    gradients = trained_in_fp32
    optimizer = sizes.total(trained, lambda weight: optimizer_bytes([weight], optim) / weight.count)
    if plan.layout.uses_deepspeed and compute.dtype.itemsize < FP32_BYTES:
        optimizer += trained_in_fp32  # DeepSpeed's master copy of the weights

    reference_model = 0.0  # no layout shards it
    if has_reference_copy:
        if config.adapter.enabled:
            values += trained_in_fp32  # only the adapter is copied
        else:
            reference_model = values

    # Sharding. The scales of quantized weights stay whole.
    shards = plan.placement.world_size // plan.replicas
    if layout.shards_weights:
        values /= shards
    if layout.shards_optimizer:
        gradients /= shards
        optimizer /= shards

    # Offloading.
    on_host = 0.0
    if plan.offload:
        on_host = gradients + optimizer
        if layout.shards_weights:
            on_host += values
    if layout.shards_weights:
        on_host = max(on_host, sizes.host_bytes_while_loading())
    if plan.offload and compute.on_gpu:
        gradients = 0
        optimizer = 0
        if layout.shards_weights:
            values = 0

    saved_weights = sum(FP32_BYTES * weight.size * weight.count for weight in trained)
    return ModelState(
        layers=sizes.layers_on_device,
        weights=values + scales + reference_model,
        gradients=gradients,
        optimizer=optimizer,
        buffers=sizes.buffer_bytes(unsharded_gradients=trained_in_fp32),
        on_host=on_host,
        checkpoint=saved_weights + optimizer_bytes(trained, optim),
    )


def add_vision_towers(
    state: ModelState, towers: VisionTowerSize, config: Config, plan: Plan, compute: ComputeOptions
) -> None:
    """Add the weights, gradients and optimizer state of the vision towers to `state`.

    Their weights count in full: frozen towers are never sharded, and trained ones stay gathered for a micro-batch.
    """
    trained_parameters = towers.trained_parameters(config.adapter)
    trained_in_fp32 = FP32_BYTES * trained_parameters
    as_one_weight = Weight(shape=(trained_parameters,), is_trained=True)
    optimizer = optimizer_bytes([as_one_weight], config.trainer_settings["optim"])

    if (
        config.adapter.enabled or plan.layout.uses_deepspeed
    ):  # what is trained is then separate from the towers' own weights
        state.weights += towers.parameters * compute.dtype.itemsize + trained_in_fp32
    else:
        state.weights += towers.parameters * FP32_BYTES
    state.gradients += trained_in_fp32
    if plan.layout.shards_optimizer:
        state.optimizer += optimizer / plan.placement.world_size
    else:
        state.optimizer += optimizer
    state.checkpoint += trained_in_fp32 + optimizer


def optimizer_bytes(trained: Iterable[Weight], optim: str) -> int:
    """Return the bytes of the unsharded state that the optimizer named `optim` keeps for these weights.

    An optimizer that is not known here is counted as AdamW, which few exceed.
    """
    if optim == "adafactor":
        return sum(weight.count * _adafactor_bytes(weight) for weight in trained)

    moments = next((count for pattern, count in _MOMENTS.items() if re.search(pattern, optim)), _MOMENTS_OF_ADAM)
    bits = 32
    bits_in_name = re.search(r"(\d+)bit", optim)
    if bits_in_name:
        bits = int(bits_in_name[1])
    return int(sum(weight.count * moments * _moment_bytes(weight, bits) for weight in trained))


def _adafactor_bytes(weight: Weight) -> int:
    """Return Adafactor's state for a weight: a value for each row and each column of a matrix, or all of a vector."""
    if len(weight.shape) < 2:
        return FP32_BYTES * weight.size
    rows, columns = weight.shape[-2:]
    return FP32_BYTES * (weight.size // rows + weight.size // columns)


def _moment_bytes(weight: Weight, bits: int) -> float:
    """Return the bytes of one moment of a weight, in an optimizer that keeps its state in so many bits."""
    is_quantized = bits < 32 and weight.size >= _SMALLEST_QUANTIZED_STATE and not weight.is_embedding
    if is_quantized:
        return weight.size * (bits / 8 + FP32_BYTES / _VALUES_PER_SCALE)
    return weight.size * FP32_BYTES


class _StoredBytes(NamedTuple):
    """The bytes of one weight. Only a quantized weight has scales."""

    values: int
    scales: int = 0


class _WeightSizes:
    """Counts the bytes that a skeleton's weights take on one device, in the plan's precision and quantization."""

    def __init__(self, skeleton: Skeleton, config: Config, plan: Plan, compute: ComputeOptions) -> None:
        self._skeleton = skeleton
        self._plan = plan
        self._compute = compute
        self._itemsize = compute.dtype.itemsize

        self.layers_on_device = math.ceil(skeleton.depth / plan.placement.stages)
        self._share_of_layers = self.layers_on_device / skeleton.depth

        self._file_quantization = stored_quantization(skeleton.model.config)
        self._double_quant = self._file_quantization.get("bnb_4bit_use_double_quant", config.quantization.double_quant)

    def total(self, weights: Iterable[Weight], amount_of: Callable[[Weight], float]) -> float:
        """Sum an amount over the weights. A layer's weight counts once for each such layer on this device."""

        def on_device(weight: Weight) -> float:
            in_whole_model = amount_of(weight) * weight.count
            if weight.is_in_layer:
                return in_whole_model * self._share_of_layers
            return in_whole_model

        return sum(on_device(weight) for weight in weights)

    def stored(self, weight: Weight) -> _StoredBytes:
        """Return the bytes in which one unsharded instance of a weight is held."""
        if weight.is_trained:
            return _StoredBytes(weight.size * self._compute.trained_dtype.itemsize)
        if not weight.is_quantizable and not self._is_quantized_stack(weight):
            return _StoredBytes(weight.size * self._itemsize)

        inputs = weight.shape[-1]
        outputs = weight.size // inputs
        return _StoredBytes(*self._plan.quantizer.stored_bytes(outputs, inputs, self._itemsize, self._double_quant))

    def host_bytes_while_loading(self) -> float:
        """Return the bytes of the weights that cannot stay in the memory-mapped files.

        Each rank holds them whole in host memory until they are sharded.
        """

        def loaded_bytes(weight: Weight) -> int:
            if weight.is_expert_stack or "load_in_4bit" in self._file_quantization:
                return self.stored(weight).values
            return _HALF_PRECISION_BYTES * weight.size

        if self._file_quantization:
            return self.total(self._skeleton.weights, loaded_bytes)
        quantized_stacks = [weight for weight in self._skeleton.weights if self._is_quantized_stack(weight)]
        return self.total(quantized_stacks, loaded_bytes)

    def buffer_bytes(self, unsharded_gradients: float) -> float:
        """Return what a step holds for a while: unpacked weights, DDP's gradient buckets and gathered weights."""
        buffers = self._unpacked_linear_bytes()
        if self._plan.layout.has_buckets:
            buffers += unsharded_gradients
        buffers += self._expert_buffer_bytes()
        if self._plan.layout.shards_weights:
            buffers += self._gathered_bytes()
        return buffers

    def _unpacked_linear_bytes(self) -> float:
        """Return the bytes of the largest frozen linear weight while it is unpacked or cast for its matmul."""
        largest = max((weight.size for weight in self._skeleton.weights if weight.is_quantizable), default=0)
        unpacked = 0.0
        if self._compute.is_quantized:
            unpacked += largest * self._itemsize
        if self._plan.precision.value == "fp8":
            unpacked += largest * self._itemsize / 2
        return unpacked

    def _expert_buffer_bytes(self) -> int:
        """Return the bytes of the copies that are made of one layer's stacks of experts."""
        stacks = [weight.size * self._itemsize for weight in self._skeleton.weights if weight.is_expert_stack]
        copies = 0
        if self._compute.quantizes_experts:  # a layer's experts are unpacked together
            copies += sum(stacks[:_STACKS_PER_LAYER])
        if self._skeleton.has_adapted_experts:  # PEFT makes the sum of a stack and its adapter, and the sum's gradient
            copies += max(stacks, default=0)
        return copies

    def _gathered_bytes(self) -> float:
        """Return the bytes of the sharded weights that are whole at one time: a few layers, and all outside layers."""

        def gathered(weight: Weight) -> int:
            if weight.is_trained:
                return weight.size * (2 * self._itemsize + FP32_BYTES)
            return self.stored(weight).values

        weights = self._skeleton.weights
        in_layers = self.total([weight for weight in weights if weight.is_in_layer], gathered)
        outside_layers = self.total([weight for weight in weights if not weight.is_in_layer], gathered)
        return _GATHERED_LAYERS * in_layers / self._skeleton.depth + outside_layers

    def _is_quantized_stack(self, weight: Weight) -> bool:
        return weight.is_expert_stack and self._compute.quantizes_experts
