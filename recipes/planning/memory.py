"""The memory model: how many bytes the fullest device of a plan holds at its peak.

The peak is the sum of
- the model's state: weights, gradients, optimizer state and the layout's buffers, from `model_state.py`;
- the activations of the largest micro-batch, from what `activations.py` measures for one layer;
- the working memory of the most demanding operation, such as the head's logits or a layer's backward pass;
- the process's own overhead, and the allocator's fragments.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from recipes.compat.models import has_plain_attention
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import GIB, Memory, MemoryNeeds, MicroBatchLimit, Plan, Recipe
from recipes.models.loading import empty_model
from recipes.models.storage import dtype_of
from recipes.models.towers import attends_both_ways, detach_towers
from recipes.planning.activation_checkpointing import MLP_TILE, USABLE_SHARE, WORKING_SHARE, layers_to_checkpoint
from recipes.planning.activations import LayerActivations, measure_layer_activations
from recipes.planning.batching import MemoryBudget, generation_bytes, sampling_limit
from recipes.planning.micro_batches import MicroBatchShape, fullest_micro_batch, row_width
from recipes.planning.model_state import FP32_BYTES, ModelState, add_vision_towers, model_state
from recipes.planning.skeleton import Skeleton
from recipes.planning.stand_ins import ComputeOptions
from recipes.planning.towers import VisionTowerSize
from recipes.planning.workload import Workload

# The CUDA context, or Python with its imports.
_PROCESS_BYTES = {"cuda": 0.6 * GIB, "cpu": 0.7 * GIB, "mps": 0.7 * GIB}
_NCCL_BYTES = 0.5 * GIB
_FRAGMENT_SHARE = 1 / USABLE_SHARE["cuda"] - 1

# TRL's fused head computes the logits in tiles of this many tokens by this many vocabulary entries.
_HEAD_TILE_TOKENS = 4096
_HEAD_TILE_VOCABULARY = 32768
_FP32_TILES_WITHOUT_TRITON = 5
_TILES_WITH_FROZEN_MODEL = 2  # one of each model's logits
_COPIES_OF_FULL_LOGITS = 3  # the logits, their softmax and its gradient
_TENSORS_PER_MLP_TILE = 5  # the gate, the values and their product, and the gradients of the first two

# Takes the place of WORKING_SHARE under fused LoRA, whose MLP recomputes what a plain MLP would have kept.
_WORKING_SHARE_WHEN_FUSED = 0.7
# The step of these optimizers allocates temporaries that are as large as the gradients.
_OPTIMIZERS_WITH_TEMPORARIES = ("adamw_torch", "rmsprop", "adagrad")
# The most tokens that the fast path joins under one mask, where it has to use the model's own attention.
_MOST_TOKENS_UNDER_ONE_MASK = 2048
_GPU_PADDING_MULTIPLE = 128


@dataclass(frozen=True)
class _Activations:
    """What the layers hold of one micro-batch at the peak, in bytes."""

    on_device: float
    offloaded: float  # the inputs of checkpointed layers that wait in host memory
    recomputed_layer: float  # the part of `on_device` that belongs to the layer that is being recomputed
    checkpointed_layers: int


class MemoryModel:
    """Estimates the memory of runs on one model. It caches what it has measured, so trying many settings is quick."""

    def __init__(self, recipe: Recipe, model_config: Any, *, trusted: bool = False) -> None:
        self._recipe = recipe
        self.config = model_config
        self.meta_model = empty_model(model_config, trusted)
        if self.meta_model.get_output_embeddings() is None:
            kind = model_config.model_type
            raise UserError(f"a {kind} model does not say which layer is its head, which TRL needs. Name another.")

        self.parameters = sum(weight.numel() for weight in self.meta_model.parameters())
        self._towers = VisionTowerSize.of(self.meta_model)
        detach_towers(self.meta_model)

        self._skeletons: dict[tuple[str, bool], Skeleton] = {}
        self._measured_layers: dict[tuple[Skeleton, ComputeOptions], LayerActivations] = {}

    def estimate(self, config: Config, plan: Plan, workload: Workload, capacity: float) -> Memory:
        """Return what the fullest device holds at the workload's peak, if `capacity` bytes of it are free."""
        skeleton = self._skeleton(config, workload)
        compute = self._compute_options(config, plan, workload)
        needs = self._recipe.memory(config, plan)

        # What does not depend on the micro-batch.
        state = self._model_state(skeleton, compute, needs, config, plan, workload, capacity)
        training_state = state.gradients + state.optimizer + state.buffers
        process = _process_bytes(plan)

        # What the largest micro-batch takes. Under context parallelism, a rank has only a part of its tokens.
        micro_batch = self.largest_micro_batch(config, plan, workload)
        tokens = math.ceil(micro_batch.tokens / plan.context)
        layer = self._measured_layer(skeleton, compute)
        layer_bytes = layer.kept_bytes(tokens, micro_batch.attention_length)
        outside_layers = self._activations_outside_layers(skeleton, compute, config, workload, tokens)
        head = _head_bytes(skeleton, compute, tokens, has_frozen_model=bool(workload.frozen_model_bytes(1)))
        if needs.logits:
            head += _COPIES_OF_FULL_LOGITS * FP32_BYTES * micro_batch.tokens * skeleton.config.vocab_size

        usable = USABLE_SHARE[plan.placement.kind] * (capacity - process - state.weights)
        activations = _activations_after_checkpointing(
            config,
            plan,
            layers=state.layers,
            layer_bytes=layer_bytes,
            input_bytes=tokens * layer.input_bytes_per_token,
            outside_layers=outside_layers,
            budget=usable - training_state - outside_layers - head,
        )

        # Working memory is that of the most demanding operation. The head's tiles are gone by the time that a layer is
        # recomputed or goes backward.
        working = max(head - activations.recomputed_layer, _backward_pass_bytes(compute, layer_bytes))
        if compute.tiles_mlp:
            working += _mlp_tile_bytes(skeleton, compute, tokens)

        # The optimizer's step comes after the activations and sampling comes before them, so each can use their room.
        if compute.on_gpu and config.trainer_settings["optim"] in _OPTIMIZERS_WITH_TEMPORARIES:
            working = max(working, state.gradients - activations.on_device)
        sampling_budget = 0
        if compute.on_gpu:
            # This goes by the card's size and not by what is free, so that a resumed run has the same batches.
            card_size = min((gpu.total_bytes for gpu in plan.gpus_with_own_memory), default=capacity)
            sampling_budget = generation_bytes(card_size - process - state.weights - training_state)
        if needs.sampled_tokens and not needs.engine_share:
            budget = MemoryBudget.of(sampling_budget, skeleton.config, compute.dtype.itemsize)
            working = max(working, _sampling_bytes(budget, needs, workload, plan) - activations.on_device)

        fragments = (training_state + activations.on_device + working) * _FRAGMENT_SHARE
        return Memory(
            weights=int(state.weights),
            gradients=int(state.gradients),
            optimizer=int(state.optimizer),
            activations=int(activations.on_device),
            buffers=int(state.buffers + working),
            runtime=int(process + fragments),
            recomputed_layers=activations.checkpointed_layers,
            on_host=int(state.on_host + activations.offloaded),
            checkpoint=int(state.checkpoint),
            beside_layers=int(state.buffers + outside_layers + head),
            for_sampling=sampling_budget,
        )

    def largest_micro_batch(self, config: Config, plan: Plan, workload: Workload) -> MicroBatchShape:
        """Return the shape of the micro-batch that holds the workload's longest row, filled up to the plan's limit."""
        workload = workload.with_sampled_replies(self._recipe.memory(config, plan))
        attends_by_row = self._compute_options(config, plan, workload).attends_by_row
        limit = self._effective_limit(config, plan, workload, attends_by_row)

        widths = [row_width(parts, limit.form) for parts in workload.parts]
        rows = fullest_micro_batch(widths, plan.data_ranks, limit)

        if limit.form == "padded":
            length = _padded_length(workload.longest, config, plan)
            sequences_per_row = max(1, len(workload.parts[0]) - 1)
            return MicroBatchShape(len(rows), len(rows) * sequences_per_row * length, attention_length=length)

        tokens = sum(widths[row] for row in rows)
        if attends_by_row:
            return MicroBatchShape(len(rows), tokens, attention_length=workload.longest)
        return MicroBatchShape(len(rows), tokens, attention_length=tokens)

    def targets_without_experts(self, config: Config, workload: Workload) -> list[str]:
        """Return the `adapter.target_modules` that would keep a new adapter off the experts of a mixture.

        The list is empty if the adapter is not on experts, or continues an earlier run's and so cannot be changed.
        """
        skeleton = self._skeleton(config, workload)
        if not skeleton.has_adapted_experts or workload.continues_adapter:
            return []
        mlp_names = ("gate_proj", "up_proj", "down_proj")  # by these, PEFT would find the experts again
        return [name for name in skeleton.adapted_linear_names if name not in mlp_names]

    def _model_state(
        self,
        skeleton: Skeleton,
        compute: ComputeOptions,
        needs: MemoryNeeds,
        config: Config,
        plan: Plan,
        workload: Workload,
        capacity: float,
    ) -> ModelState:
        """Return the trained model's state, plus that of the other models on the device and of any vision towers."""
        # A new adapter needs no copy as its reference: turning the adapter off gives the starting model.
        has_new_adapter = config.adapter.enabled and not workload.continues_adapter
        state = model_state(skeleton, config, plan, compute, has_reference_copy=needs.reference and not has_new_adapter)

        state.weights += workload.frozen_model_bytes(compute.dtype.itemsize)
        if needs.engine_share and compute.on_gpu:
            state.weights += self._vllm_bytes(needs.engine_share, compute, capacity)
        if workload.pixel_values_per_token or config.adapter.vision:
            add_vision_towers(state, self._towers, config, plan, compute)
        return state

    def _vllm_bytes(self, share: float, compute: ComputeOptions, capacity: float) -> float:
        """Return vLLM's share of the GPU, which it takes whatever it needs.

        Raise a UserError if that share cannot hold the unquantized weights.
        """
        reserved = share * capacity
        weights = self.parameters * compute.dtype.itemsize
        if weights <= reserved:
            return reserved

        sufficient_share = math.ceil(100 * (weights + GIB) / capacity) / 100
        if sufficient_share < 1:
            fix = f"Set train.vllm_gpu_memory_utilization={sufficient_share}, or leave train.use_vllm out."
        else:
            fix = "Leave train.use_vllm out."
        raise UserError(
            f"vLLM needs {weights / GIB:.1f} GiB for its copy of the weights, and its share of the GPU is "
            f"{reserved / GIB:.1f}. {fix}"
        )

    def _activations_outside_layers(
        self, skeleton: Skeleton, compute: ComputeOptions, config: Config, workload: Workload, tokens: int
    ) -> float:
        """Return the bytes that the last norm, the head and the vision towers keep for the backward pass."""
        hidden_values = tokens * skeleton.config.hidden_size
        last_norm = hidden_values * FP32_BYTES
        head_input = hidden_values * compute.dtype.itemsize
        towers = self._towers.activation_bytes(
            tokens * workload.pixel_values_per_token, compute.dtype.itemsize, is_trained=config.adapter.vision
        )
        return last_norm + head_input + towers

    def _effective_limit(self, config: Config, plan: Plan, workload: Workload, attends_by_row: bool) -> MicroBatchLimit:
        """Return the plan's limit on a micro-batch as the trainer will apply it to this model and these rows."""
        is_fast = config.speed == "auto"
        limit = MicroBatchLimit(rows=plan.micro_batch_limit.rows)
        if is_fast:
            limit.tokens = plan.micro_batch_limit.tokens

        joins_rows = is_fast or config.trainer_settings.get("packing")
        if not joins_rows or self._needs_padding(workload):
            limit.form = "padded"
            return limit

        if is_fast and not attends_by_row:
            limit.tokens = min(limit.tokens or _MOST_TOKENS_UNDER_ONE_MASK, _MOST_TOKENS_UNDER_ONE_MASK)
        has_router = hasattr(self.meta_model.config.get_text_config(), "output_router_logits")
        shares_prompts = attends_by_row and not workload.pixel_values_per_token and not has_router
        limit.form = "shared" if shares_prompts else "flat"
        return limit

    def _needs_padding(self, workload: Workload) -> bool:
        """Return whether rows cannot be joined into one sequence, because the model attends in both directions."""
        return attends_both_ways(self.meta_model, types_tokens=workload.types_tokens)

    def _compute_options(self, config: Config, plan: Plan, workload: Workload) -> ComputeOptions:
        """Return how the layers will be computed under this config and plan."""
        dtype = dtype_of(plan.precision.value)
        trained_dtype = dtype if plan.layout.uses_deepspeed else torch.float32
        is_fast = config.speed == "auto"
        on_gpu = plan.placement.kind == "cuda"
        can_fuse = is_fast and not plan.layout.gathers_on_call
        return ComputeOptions(
            dtype=dtype,
            trained_dtype=trained_dtype,
            on_gpu=on_gpu,
            is_quantized=plan.quantizer.quantizes,
            quantizes_experts=plan.quantizer.covers_experts,
            attends_by_row=is_fast and has_plain_attention(self.meta_model) and not self._needs_padding(workload),
            fuses_lora=can_fuse and plan.quantizer.is_fusable,
            has_kernels=can_fuse and on_gpu,
            tiles_mlp=plan.tiles_mlp,
            splits_rows=plan.context > 1,
        )

    def _skeleton(self, config: Config, workload: Workload) -> Skeleton:
        """Return the model's skeleton with the config's adapter. It is built once for each adapter."""
        key = (config.adapter.model_dump_json(), workload.adds_tokens)
        if key not in self._skeletons:
            self._skeletons[key] = Skeleton(self.meta_model, config.adapter, adds_tokens=workload.adds_tokens)
        return self._skeletons[key]

    def _measured_layer(self, skeleton: Skeleton, compute: ComputeOptions) -> LayerActivations:
        """Return what an average layer keeps for its backward pass. It is measured once for each pair of arguments."""
        if (skeleton, compute) not in self._measured_layers:
            self._measured_layers[skeleton, compute] = measure_layer_activations(skeleton, compute)
        return self._measured_layers[skeleton, compute]


def _process_bytes(plan: Plan) -> float:
    """Return what a rank takes of its device before it holds any tensor."""
    process = _PROCESS_BYTES[plan.placement.kind]
    if plan.placement.kind == "cuda" and plan.placement.world_size > 1:
        return process + _NCCL_BYTES
    return process


def _padded_length(length: int, config: Config, plan: Plan) -> int:
    """Round a row's length up to the multiple that the collator pads to."""
    default = _GPU_PADDING_MULTIPLE if plan.placement.kind == "cuda" else 1
    multiple = config.trainer_settings.get("pad_to_multiple_of", default) or 1
    return math.ceil(length / multiple) * multiple


def _activations_after_checkpointing(
    config: Config,
    plan: Plan,
    *,
    layers: int,
    layer_bytes: float,
    input_bytes: float,
    outside_layers: float,
    budget: float,
) -> _Activations:
    """Decide how many of a device's layers are checkpointed, and return the activations that remain.

    A layer keeps `layer_bytes` for its backward pass, or only `input_bytes` if it is checkpointed. Where the choice is
    ours, as few layers are checkpointed as will fit in `budget`. Otherwise the trainer's settings decide.
    """
    if config.chooses_checkpoints and not plan.layout.gathers_on_call:
        checkpointed, offloads = layers_to_checkpoint(layers, layer_bytes, input_bytes, budget)
    else:
        settings = config.trainer_settings
        options = settings.get("activation_checkpointing_kwargs") or {}
        checkpointed = 0
        if settings.get("activation_checkpointing", True):
            checkpointed = math.ceil(layers / options.get("every_n_layers", 1))
        offloads = bool(options.get("offload") or settings.get("activation_offloading"))

    on_device = (layers - checkpointed) * layer_bytes
    checkpointed_inputs = checkpointed * input_bytes
    offloaded = 0.0
    if offloads and plan.placement.kind == "cuda":
        offloaded = checkpointed_inputs
    else:
        on_device += checkpointed_inputs

    # Even if all layers are checkpointed, one holds all its activations while it is recomputed.
    recomputed_layer = 0.0
    if checkpointed == layers:
        recomputed_layer = layer_bytes
    return _Activations(on_device + outside_layers + recomputed_layer, offloaded, recomputed_layer, checkpointed)


def _head_bytes(skeleton: Skeleton, compute: ComputeOptions, tokens: int, *, has_frozen_model: bool) -> float:
    """Return the working memory of TRL's fused head for so many tokens: tiles of logits, and gradients in fp32."""
    head = skeleton.model.get_output_embeddings().weight
    vocabulary_size, hidden_size = head.shape
    tile_tokens = min(tokens, _HEAD_TILE_TOKENS)

    logit_tiles = tile_tokens * _HEAD_TILE_VOCABULARY * compute.dtype.itemsize
    if not compute.on_gpu:
        fp32_tile = FP32_BYTES * tile_tokens * min(vocabulary_size, _HEAD_TILE_VOCABULARY)
        logit_tiles += _FP32_TILES_WITHOUT_TRITON * fp32_tile
    if has_frozen_model:
        logit_tiles += _TILES_WITH_FROZEN_MODEL * FP32_BYTES * tile_tokens * _HEAD_TILE_VOCABULARY

    input_gradient = FP32_BYTES * hidden_size * tokens
    weight_gradient = 0
    if head.requires_grad:
        weight_gradient = FP32_BYTES * hidden_size * vocabulary_size
    return logit_tiles + input_gradient + weight_gradient


def _backward_pass_bytes(compute: ComputeOptions, layer_bytes: float) -> float:
    """Return what a layer's backward pass needs beyond the `layer_bytes` that the layer has kept."""
    if compute.fuses_lora:
        return _WORKING_SHARE_WHEN_FUSED * layer_bytes
    return WORKING_SHARE * layer_bytes


def _mlp_tile_bytes(skeleton: Skeleton, compute: ComputeOptions, tokens: int) -> int:
    """Return what a tiled MLP holds while one tile of its tokens goes backward."""
    mlp_width = max(max(weight.shape) for weight in skeleton.weights if weight.is_quantizable)
    return _TENSORS_PER_MLP_TILE * min(MLP_TILE, tokens) * mlp_width * compute.dtype.itemsize


def _sampling_bytes(budget: MemoryBudget, needs: MemoryNeeds, workload: Workload, plan: Plan) -> float:
    """Return the bytes of the replies that a rank samples at once, if each reply is as long as it may be."""
    prompts_per_rank = math.ceil(len(workload.parts) / plan.data_ranks)
    gpu_budget = budget if budget.total else None
    limit = sampling_limit(gpu_budget, prompts_per_rank, needs.samples)
    prompts = limit.prompts_per_batch(workload.longest, needs.sampled_tokens)
    return prompts * budget.bytes_for_prompt(workload.longest, needs.sampled_tokens, needs.samples)
