"""The memory model: what the fullest device of a plan holds at its peak."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from recipes.compat.models import has_plain_attention, stored_quantization
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import GIB, Memory, MemoryNeeds, MicroBatchLimit, Plan, Recipe
from recipes.models.loading import empty_model
from recipes.models.storage import dtype_of
from recipes.models.towers import attends_both_ways, detach_towers
from recipes.planning.activation_checkpointing import MLP_TILE, USABLE_SHARE, WORKING_SHARE, layers_to_checkpoint
from recipes.planning.activations import Kept, Method, kept_by_a_layer
from recipes.planning.batching import GpuBudget, generation_bytes, sampling_limit
from recipes.planning.micro_batches import fullest_micro_batch, width
from recipes.planning.optimizer_state import optimizer_bytes
from recipes.planning.skeleton import Skeleton, Weight
from recipes.planning.towers import Towers
from recipes.planning.workload import Workload

_PROCESS = {"cuda": 0.6 * GIB, "cpu": 0.7 * GIB, "mps": 0.7 * GIB}  # the CUDA context, or Python with its imports
_NCCL = 0.5 * GIB
_TILE_TOKENS, _TILE_WORDS = 4096, 32768  # of TRL's fused head
_TILES_WITHOUT_TRITON = 5
_WORKING_WHEN_FUSED = 0.7  # of what a layer keeps; its MLP makes again what a plain one would have kept
_WITH_TEMPORARIES = ("adamw_torch", "rmsprop", "adagrad")  # as large as the gradients
_ONE_MASK = 2048  # the most tokens that the fast path joins where attention is the model's own


class MicroBatchShape(NamedTuple):
    rows: int
    tokens: int
    span: int  # the side of its attention's mask or matrix


class MemoryModel:
    """Of one model's shape. It remembers what it has counted, so trying many settings is quick."""

    def __init__(self, recipe: Recipe, model_config: Any, *, trusted: bool = False) -> None:
        self._recipe, self.whole = recipe, empty_model(model_config, trusted)
        if self.whole.get_output_embeddings() is None:
            kind = model_config.model_type
            raise UserError(f"a {kind} model does not say which layer is its head, which TRL needs. Name another.")
        self.config = model_config
        self._skeletons: dict[str, Skeleton] = {}
        self._kept: dict[tuple[Skeleton, Method], tuple[Kept, int]] = {}
        self.parameters = sum(weight.numel() for weight in self.whole.parameters())
        self._towers = Towers.of(self.whole)
        detach_towers(self.whole)

    def estimate(self, config: Config, plan: Plan, workload: Workload, capacity: float) -> Memory:
        skeleton, method = self._skeleton(config, workload), self._method(config, plan, workload)
        kind = plan.placement.kind
        needs = self._recipe.memory(config, plan)
        # A new adapter is its own reference once it is turned off.
        state = _State(
            skeleton, config, plan, method, needs.reference and (workload.continues or not config.adapter.enabled)
        )
        state.weights += workload.teacher_bytes(method.dtype.itemsize)
        if needs.engine_share and kind == "cuda":
            state.weights += self._engine_bytes(needs.engine_share, method, capacity)
        if workload.pixel_values or config.adapter.vision:
            state.add_towers(self._towers, config, plan, method)
        one = self.worst_micro_batch(config, plan, workload)
        all_tokens, one = one.tokens, one._replace(tokens=math.ceil(one.tokens / plan.context))
        if (skeleton, method) not in self._kept:
            self._kept[skeleton, method] = kept_by_a_layer(skeleton, method)
        kept, per_token = self._kept[skeleton, method]
        layer, inputs, depth = kept.at(one.tokens, one.span), one.tokens * per_token, state.depth

        process = _PROCESS[kind] + _NCCL * (kind == "cuda" and plan.placement.world_size > 1)
        ends = one.tokens * skeleton.config.hidden_size * (4 + method.dtype.itemsize)  # the last norm's, and the head's
        ends += self._towers.activations(
            one.tokens * workload.pixel_values, method.dtype.itemsize, is_trained=config.adapter.vision
        )
        head, settled = _head_bytes(skeleton, method, one.tokens), state.gradients + state.optimizer + state.buffers
        if workload.teacher_bytes(1):  # a tile of each model's logits, in fp32
            head += 2 * 4 * min(one.tokens, _TILE_TOKENS) * _TILE_WORDS
        if needs.logits:
            head += 3 * 4 * all_tokens * skeleton.config.vocab_size  # the logits, their softmax and its gradient
        budget = USABLE_SHARE[kind] * (capacity - process - state.weights) - settled - ends - head
        settings = config.trainer_settings
        options = settings.get("activation_checkpointing_kwargs") or {}
        if not config.chooses_checkpoints or plan.layout.gathers_on_call:
            checkpointed = math.ceil(depth / options.get("every_n_layers", 1)) * settings.get(
                "activation_checkpointing", True
            )
            offloads = options.get("offload") or settings.get("activation_offloading")
        else:
            checkpointed, offloads = layers_to_checkpoint(depth, layer, inputs, budget)
        waiting = checkpointed * inputs
        offloads = kind == "cuda" and bool(offloads)
        activations = (depth - checkpointed) * layer + (0 if offloads else waiting) + ends
        # The head's tiles are gone by the time that a layer is recomputed or goes backward.
        current = layer * (checkpointed == depth)
        backward = (_WORKING_WHEN_FUSED if method.fuses_lora else WORKING_SHARE) * layer
        activations, working = activations + current, max(head - current, backward)
        if method.tiles_mlp:  # a tile's gate, values and their product, and the gradients of the first two
            widest = max(max(weight.shape) for weight in skeleton.weights if weight.is_quantizable)
            working += 5 * min(MLP_TILE, one.tokens) * widest * method.dtype.itemsize
        if kind == "cuda" and settings["optim"] in _WITH_TEMPORARIES:  # by then the activations are gone
            working = max(working, state.gradients - activations)
        for_sampling = 0
        if kind == "cuda":  # by the card's size and not by what is free, so that a resumed run has the same batches
            size = min((gpu.total_bytes for gpu in plan.gpus_with_own_memory), default=capacity)
            for_sampling = generation_bytes(size - process - state.weights - settled)
        if needs.sampled_tokens and not needs.engine_share:  # sampling comes before the activations
            costs = GpuBudget.of(for_sampling, skeleton.config, method.dtype.itemsize)
            working = max(working, _sampling_bytes(costs, needs, workload, plan) - activations)
        fragments = (settled + activations + working) * (1 / USABLE_SHARE["cuda"] - 1)
        sizes = (
            state.weights,
            state.gradients,
            state.optimizer,
            activations,
            state.buffers + working,
            process + fragments,
        )
        on_host, beside_layers = state.on_host + offloads * waiting, state.buffers + ends + head
        return Memory(*map(int, (*sizes, checkpointed, on_host, state.checkpoint, beside_layers, for_sampling)))

    def worst_micro_batch(self, config: Config, plan: Plan, workload: Workload) -> MicroBatchShape:
        workload = workload.sampled(self._recipe.memory(config, plan))
        limit, text = plan.micro_batch_limit, self.whole.config.get_text_config()
        by_row, is_padding_free = self._method(config, plan, workload).attends_by_row, config.speed == "auto"
        is_padding_free |= bool(config.trainer_settings.get("packing"))
        is_padding_free &= not self._stays_padded(workload)
        tokens = limit.tokens if by_row or not is_padding_free else min(limit.tokens or _ONE_MASK, _ONE_MASK)
        shares = by_row and not workload.pixel_values and not hasattr(text, "output_router_logits")
        limit = MicroBatchLimit(
            tokens if config.speed == "auto" else None,
            limit.rows,
            "shared" if shares else "flat" if is_padding_free else "padded",
        )
        widths = [width(parts, limit.form) for parts in workload.parts]
        chosen = [widths[row] for row in fullest_micro_batch(widths, plan.data_ranks, limit)]
        if is_padding_free:
            return MicroBatchShape(len(chosen), sum(chosen), workload.longest if by_row else sum(chosen))
        multiple = config.trainer_settings.get("pad_to_multiple_of", 128 * (plan.placement.kind == "cuda")) or 1
        length = math.ceil(workload.longest / multiple) * multiple
        return MicroBatchShape(len(chosen), len(chosen) * max(1, len(workload.parts[0]) - 1) * length, length)

    def targets_beside_experts(self, config: Config, workload: Workload) -> list[str]:
        """A new adapter's, if it is on a mixture's experts. By an MLP's names, PEFT would find those again."""
        layers, stacks = self._skeleton(config, workload).adapted
        is_open = stacks and not workload.continues
        return [name for name in layers if is_open and name not in ("gate_proj", "up_proj", "down_proj")]

    def _engine_bytes(self, share: float, method: Method, capacity: float) -> float:
        """vLLM takes its share of the GPU whatever it needs, and that must hold the weights unquantized."""
        weights = self.parameters * method.dtype.itemsize
        if weights > share * capacity:
            enough = math.ceil(100 * (weights + GIB) / capacity) / 100
            fix = f"Set train.vllm_gpu_memory_utilization={enough}, or leave" if enough < 1 else "Leave"
            raise UserError(
                f"vLLM needs {weights / GIB:.1f} GiB for its copy of the weights, and its share of the GPU is "
                f"{share * capacity / GIB:.1f}. {fix} train.use_vllm out."
            )
        return share * capacity

    def _skeleton(self, config: Config, workload: Workload) -> Skeleton:
        if (key := config.adapter.model_dump_json()) not in self._skeletons:
            self._skeletons[key] = Skeleton(self.whole, config.adapter, adds_tokens=workload.adds_tokens)
        return self._skeletons[key]

    def _stays_padded(self, workload: Workload) -> bool:
        return attends_both_ways(self.whole, types_tokens=workload.types_tokens)

    def _method(self, config: Config, plan: Plan, workload: Workload) -> Method:
        dtype = dtype_of(plan.precision.value)
        is_fast, on_gpu = config.speed == "auto", plan.placement.kind == "cuda"
        fuses = is_fast and not plan.layout.gathers_on_call
        return Method(
            dtype=dtype,
            weights_dtype=dtype if plan.uses_deepspeed else torch.float32,
            on_gpu=on_gpu,
            is_quantized=plan.quantizer.quantizes,
            packs_experts=plan.quantizer.covers_experts,
            attends_by_row=is_fast and has_plain_attention(self.whole) and not self._stays_padded(workload),
            fuses_lora=fuses and plan.quantizer.is_fusable,
            has_kernels=fuses and on_gpu,
            tiles_mlp=plan.tiles_mlp,
            splits_rows=plan.context > 1,
        )


class _State:
    """What a device holds between steps, and what its layout adds during one."""

    def __init__(self, skeleton: Skeleton, config: Config, plan: Plan, method: Method, has_copy: bool) -> None:
        layout, ranks, settings = plan.layout, plan.placement.world_size // plan.replicas, config.trainer_settings
        self.depth = math.ceil(skeleton.depth / plan.placement.stages)
        share, itemsize = self.depth / skeleton.depth, method.dtype.itemsize
        stored = stored_quantization(skeleton.model.config)
        double_quant = stored.get("bnb_4bit_use_double_quant", config.quantization.double_quant)

        def sizes(weight: Weight) -> tuple[int, int]:
            if weight.is_trained:
                return weight.size * method.weights_dtype.itemsize, 0
            if not (weight.is_quantizable or (weight.is_stack and method.packs_experts)):
                return weight.size * itemsize, 0
            inputs = weight.shape[-1]
            return plan.quantizer.stored_bytes(weight.size // inputs, inputs, itemsize, double_quant)

        def total(amounts: Iterable[tuple[Weight, float]]) -> float:
            return sum(amount * weight.times * (share if weight.is_in_layer else 1) for weight, amount in amounts)

        weights, trained = skeleton.weights, [weight for weight in skeleton.weights if weight.is_trained]
        values, scales = (total((weight, sizes(weight)[part]) for weight in weights) for part in (0, 1))
        gradients = 4 * total((weight, weight.size) for weight in trained)
        optimizer = total((weight, optimizer_bytes([weight], settings["optim"]) / weight.times) for weight in trained)
        self.checkpoint = sum(4 * weight.size * weight.times for weight in trained) + optimizer_bytes(
            trained, settings["optim"]
        )
        optimizer += gradients * (plan.uses_deepspeed and itemsize < 4)  # its fp32 copy of the weights
        # What cannot stay in the mapped files is whole in each rank's host memory until it is sharded.
        copied = (one for one in weights if stored or (one.is_stack and method.packs_experts))
        is_packed = [(one, one.is_stack or "load_in_4bit" in stored) for one in copied]
        loading = total((one, sizes(one)[0] if packed else 2 * one.size) for one, packed in is_packed)
        whole_copy = values * (has_copy and not config.adapter.enabled)  # which no layout shards
        values += gradients * (has_copy and config.adapter.enabled)

        # A frozen weight is unpacked or cast for its product.
        largest = max((weight.size for weight in weights if weight.is_quantizable), default=0)
        self.buffers = float(largest * itemsize * (method.is_quantized + (plan.precision.value == "fp8") / 2))
        self.buffers += gradients * layout.has_buckets
        # A layer's experts are unpacked together. For an adapter on a stack, PEFT makes a sum and its gradient.
        stacks = [weight.size * itemsize for weight in weights if weight.is_stack]
        self.buffers += sum(stacks[:2]) * method.packs_experts + max(stacks, default=0) * bool(skeleton.adapted[1])
        if layout.shards_weights:
            # Whole: a layer, the next, and the buffer that it arrives in; and all that is outside the layers.
            def whole(weight: Weight) -> float:
                return weight.size * (2 * itemsize + 4) if weight.is_trained else sizes(weight)[0]

            inside, outside = (
                total((one, whole(one)) for one in weights if one.is_in_layer == side) for side in (True, False)
            )
            self.buffers += 3 * inside / skeleton.depth + outside
            values /= ranks
        if layout.shards_optimizer:
            gradients, optimizer = gradients / ranks, optimizer / ranks
        self.on_host = (gradients + optimizer + values * layout.shards_weights) * plan.offload
        self.on_host = max(self.on_host, loading * layout.shards_weights)
        if plan.offload and plan.placement.kind == "cuda":
            values, gradients, optimizer = values * (not layout.shards_weights), 0, 0
        self.weights, self.gradients, self.optimizer = values + scales + whole_copy, gradients, optimizer

    def add_towers(self, towers: Towers, config: Config, plan: Plan, method: Method) -> None:
        """Whole: frozen ones are never sharded, and trained ones are gathered for a whole micro-batch."""
        trained, is_frozen = towers.trained(config.adapter), config.adapter.enabled or plan.uses_deepspeed
        whole = Weight((trained,), 1, True, is_quantizable=False, is_stack=False, is_in_layer=False, is_embedding=False)
        optimizer = optimizer_bytes([whole], config.trainer_settings["optim"])
        self.weights += towers.parameters * (method.dtype.itemsize if is_frozen else 4) + 4 * trained * is_frozen
        self.gradients += 4 * trained
        self.optimizer += optimizer / (plan.placement.world_size if plan.layout.shards_optimizer else 1)
        self.checkpoint += 4 * trained + optimizer


def _sampling_bytes(costs: GpuBudget, needs: MemoryNeeds, workload: Workload, plan: Plan) -> float:
    """What the replies that a rank samples at once take, if each is as long as it may be."""
    share = math.ceil(len(workload.parts) / plan.data_ranks)
    limit = sampling_limit(costs if costs.total else None, share, needs.samples)
    prompts = limit.prompts_of(workload.longest, needs.sampled_tokens)
    return prompts * costs.bytes_of(workload.longest, needs.sampled_tokens, needs.samples)


def _head_bytes(skeleton: Skeleton, method: Method, tokens: int) -> float:
    head = skeleton.model.get_output_embeddings().weight
    words, hidden = head.shape
    tile = min(tokens, _TILE_TOKENS) * _TILE_WORDS * method.dtype.itemsize
    if not method.on_gpu:
        tile += _TILES_WITHOUT_TRITON * 4 * min(tokens, _TILE_TOKENS) * min(words, _TILE_WORDS)
    return tile + 4 * hidden * (tokens + words * head.requires_grad)
