"""A real model, with PEFT's real adapter, whose weights are in memory only one part at a time.

A part is a layer, a tower or another module. While a part is not loaded, each of its weights is a placeholder: a single
zero, expanded to the weight's shape. Unlike the meta device, that lets the adapter and the buffers go on computing.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from recipes.compat.models import quantizable_layers, stored_quantization
from recipes.compat.stored_weights import StoredWeights
from recipes.core.errors import UserError
from recipes.core.run import BaseModel
from recipes.models.adapters import checking_adapter_fits, loadable_adapter, vocabulary_layers
from recipes.models.experts import stacks_of
from recipes.models.hub import cache_only, folder_of_model, weight_files
from recipes.models.loading import empty_model, model_config
from recipes.models.prequantized import quantizer_of
from recipes.models.storage import Storage
from recipes.models.towers import is_inside, towers_of
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import adapter_config, reading_saved_files
from recipes.system.memory import give_back_freed_memory
from recipes.terminal.progress import report_progress

_LAYER_PREFIX = re.compile(r".+?\.\d+(?=\.)")  # "model.layers.3" in "model.layers.3.mlp.up_proj.weight"
# Values of PEFT's `init_lora_weights`.
_UNMERGEABLE_INITS = ("loftq", "corda", "astra", "lora_ga")
_RESIDUAL_INITS = ("pissa", "olora")  # these subtract the initial adapter from the base weights


class LazyModel:
    """A model that computes in fp32 and reads each part's weights from disk only while that part is in use.

    Given a `storage`, each weight that it quantizes is quantized and dequantized, to have the values that training saw.

    A checkpoint has only the weights that training loaded. The other towers, and the weights' names on the hub, then
    come from `starting_model`.
    """

    def __init__(
        self,
        source: BaseModel,
        tokens: AddedTokens,
        *,
        trusted: bool,
        storage: Storage | None = None,
        starting_model: BaseModel | None = None,
    ) -> None:
        self._source = source
        self._tokens = tokens
        self._storage = storage
        config = model_config(source, trusted)
        self.model = _model_of_placeholders(source, config, tokens, trusted=trusted)

        # The weights, by the names that they have without an adapter. Tied weights are one object.
        self.weights: dict[str, torch.Tensor] = self.model.state_dict(keep_vars=True)
        towers = towers_of(self.model)
        self.parts: dict[str, list[str]] = defaultdict(list)  # the names of each part's weights
        for name in self.weights:
            self.parts[_part_of(name, towers)].append(name)

        with reading_saved_files(source.name):
            self._stores = [StoredWeights(weight_files(folder_of_model(source)), self.model)]
            if starting_model:
                self._stores.append(StoredWeights(weight_files(folder_of_model(starting_model)), self.model))
        self.stored = self._stores[-1]  # an export copies its weights' names and its shards' size from these files
        self._quantized_is_transposed = self._find_quantized_weights(config, towers)

        self._base_weights_in_adapter: dict[torch.Tensor, torch.Tensor] = {}  # the values, by their placeholder
        self._residual_init: str | None = None
        if source.adapter:
            with reading_saved_files(source.adapter), loadable_adapter(source.adapter, self._read_embeddings) as files:
                self._residual_init = self._add_adapter(files)
        self.model.eval().requires_grad_(False)

    @contextmanager
    def loaded(self, part: str, dtype: torch.dtype = torch.float32) -> Iterator[None]:
        """Hold one part's weights in memory during the block, and put the placeholders back afterwards."""
        parameters = [self.weights[name] for name in self.parts[part] if isinstance(self.weights[name], nn.Parameter)]
        give_back_freed_memory()
        try:
            with reading_saved_files(self._source.name):
                self._load(self.parts[part], dtype)
            if self._residual_init:
                self._subtract_initial_adapter(part)
            yield
        finally:
            for parameter in parameters:
                parameter.data = _placeholder(parameter)

    def is_adapted(self, part: str) -> bool:
        """Return whether PEFT has wrapped any module of that part."""
        modules = self.model.get_submodule(part).modules()
        return any(type(module).__module__.startswith("peft.") for module in modules)

    def current_weight(self, name: str) -> torch.Tensor:
        """Return the tensor that the model now has under that name. After a merge it may not be `weights[name]`."""
        return attrgetter(name)(self.model).data

    def logits(self, rows: Sequence[Sequence[int]], activity: str, **images: torch.Tensor) -> torch.Tensor:
        """Return the logits of the rows of token ids, from one forward pass that loads each part only while it runs.

        Shorter rows are padded at their end, which no earlier token sees. `activity` labels the progress bar.
        """
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

        def load_part(number: int, part: str, loading: ExitStack, *_: object) -> None:
            report_progress(activity, number / len(self.parts))
            loading.enter_context(self.loaded(part))

        def unload_part(loading: ExitStack, *_: object) -> None:
            loading.close()

        with torch.no_grad(), ExitStack() as hooks:
            for number, part in enumerate(self.parts):
                module = self.model.get_submodule(part)
                loading = hooks.enter_context(ExitStack())
                before_forward = functools.partial(load_part, number, part, loading)
                after_forward = functools.partial(unload_part, loading)
                hooks.enter_context(module.register_forward_pre_hook(before_forward))
                hooks.enter_context(module.register_forward_hook(after_forward))
            return self.model(input_ids=ids, use_cache=False, **images).logits

    def _find_quantized_weights(self, config: Any, towers: list[str]) -> dict[str, bool]:
        """Return the name of each weight that training quantized as it loaded, with whether it is stored transposed.

        Weights in a tower are left out, and so are those that the model's files hold in 4 bits already.
        """
        if not self._storage:
            return {}
        quantizer = self._storage.quantizer
        layers = {}
        if quantizer.quantizes:
            layers = dict(quantizable_layers(self.model))
        skipped: Container[str] = ()
        if quantizer_of(stored_quantization(config)):  # the publisher quantized the model, but perhaps not every layer
            skipped = self.stored.unquantized(layers)

        candidates = {}
        for name, layer in layers.items():
            if name not in skipped:
                candidates[f"{name}.weight"] = isinstance(layer, Conv1D)
        if quantizer.covers_experts:
            for name in stacks_of(self.model):
                candidates[name] = False
        return {
            name: is_transposed
            for name, is_transposed in candidates.items()
            if not is_inside(name, towers) and not self.stored.is_4_bit_layer(name)
        }

    def _load(self, names: list[str], dtype: torch.dtype) -> None:
        """Fill the named weights from the adapter's file or else the model's files. Only a buffer may be in neither."""
        missing = {name for name in names if isinstance(self.weights[name], nn.Parameter)}
        for name in names:
            from_adapter = self._base_weights_in_adapter.get(self.weights[name])
            if from_adapter is not None:
                self.weights[name].data = from_adapter.to(dtype, copy=True)
                missing.discard(name)
                continue

            location = self._find_stored(name)
            if location is None:
                continue
            store, stored_name = location
            read_dtype = dtype if name in missing else torch.float32
            for target, value in store.read(stored_name, read_dtype):  # one stored tensor may hold several weights
                if target == stored_name:
                    target = name
                self.weights[target].data = self._as_trained(target, value)
                missing.discard(target)
        if missing:
            raise ValueError(f"it has no weights for {min(missing)}")

    def _find_stored(self, name: str) -> tuple[StoredWeights, str] | None:
        """Return the first store that holds this weight or one tied to it, and the name under which it is held."""
        tied_names = [other for other, weight in self.weights.items() if weight is self.weights[name]]
        for store in self._stores:
            for candidate in (name, *tied_names):
                if candidate in store:
                    return store, candidate
        return None

    def _as_trained(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Return a stored weight as training saw it: resized to the vocabulary, and through the quantizer and back."""
        value = self._resized(value, self.weights[name].shape)
        if value.shape != self.weights[name].shape:
            expected = list(self.weights[name].shape)
            raise ValueError(f"{name} has the shape {list(value.shape)}, where config.json has {expected}")

        if not self._storage or name not in self._quantized_is_transposed:
            return value
        if self._quantized_is_transposed[name]:
            return self._storage.round_trip(value.t()).t().float().contiguous()
        return self._storage.round_trip(value.detach()).detach().float().contiguous()

    def _resized(self, value: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Return a weight that has a row for each token with as many rows as `shape`. Return any other as it is."""
        if value.shape[1:] != shape[1:]:
            return value
        if self._source.resized_to and shape[0] == self._source.resized_to:
            zeros = value.new_zeros(max(0, shape[0] - len(value)), *shape[1:])
            value = torch.cat([value[: shape[0]], zeros])
        if self._tokens.ids and value.shape[:1] < shape[:1]:  # the run added tokens, whose rows the base model lacks
            stored_rows = len(value)
            value = torch.cat([value, value.new_empty(shape[0] - stored_rows, *shape[1:])])
            self._tokens.initialise_rows(value, stored_rows)
        return value

    def _read_embeddings(self) -> torch.Tensor:
        """Return the matrix of input embeddings, read from disk."""
        with self.loaded(vocabulary_layers(self.model)[0]):
            return self.model.get_input_embeddings().weight.data

    def _add_adapter(self, files: Path) -> str | None:
        """Attach the adapter in `files`. Return its initialisation if that changed the base weights, or else None."""
        config = adapter_config(files)
        init = str(config.init_lora_weights).lower()
        if init in _UNMERGEABLE_INITS or config.layer_replication or config.alora_invocation_tokens:
            raise UserError(f"this kind of adapter cannot be merged. Load {self._source.adapter} with PEFT instead.")

        residual_init = None
        if init in _RESIDUAL_INITS:  # it needs the real weights, so `_subtract_initial_adapter` does it part by part
            residual_init = init
            config.init_lora_weights = True
        hook = self.model.register_load_state_dict_pre_hook(self._set_base_weights_aside)
        with hook, cache_only(), checking_adapter_fits(self._source.adapter or files):
            PeftModel.from_pretrained(self.model, str(files), config=config, torch_device="cpu")
        return residual_init

    def _set_base_weights_aside(
        self, model: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object
    ) -> None:
        """Take the base model's weights out of an adapter's `state` before it is loaded, and keep them for `_load`.

        An adapter's file may have such weights, for example trained biases, and a placeholder has no room for them.
        """
        base_weights = set(self.weights.values())
        targets = model.state_dict(prefix=prefix, keep_vars=True)
        self._base_weights_in_adapter = {}
        for key in list(state):
            if targets.get(key) in base_weights:
                self._base_weights_in_adapter[targets[key]] = state.pop(key)

    def _subtract_initial_adapter(self, part: str) -> None:
        """Redo PiSSA's or OLoRA's initialisation on a loaded part, to get the base weights that training saw.

        PEFT also overwrites the trained adapter with the initial one, so the trained matrices are put back.
        """
        for layer in self.model.get_submodule(part).modules():
            if not isinstance(layer, LoraLayer):
                continue
            lora_a = layer.lora_A["default"].weight
            lora_b = layer.lora_B["default"].weight
            trained_a = lora_a.data.clone()
            trained_b = lora_b.data.clone()
            if self._residual_init == "olora":
                layer.olora_init("default")
            else:
                layer.pissa_init("default", self._residual_init)
            lora_a.data = trained_a
            lora_b.data = trained_b

        for name in self.parts[part]:
            if name in self._quantized_is_transposed:
                self.weights[name].data = self._as_trained(name, self.weights[name].data)


def _model_of_placeholders(source: BaseModel, config: Any, tokens: AddedTokens, *, trusted: bool) -> Any:
    """Build the model with real buffers and a placeholder for each parameter. Sets `config` to the run's vocabulary."""
    text_config = config.get_text_config()
    text_config.vocab_size = source.resized_to or tokens.rows_needed(text_config.vocab_size)
    if hasattr(text_config, "rescale_every"):  # RWKV would divide its weights in place when it is evaluated
        text_config.rescale_every = 0

    model = empty_model(config, trusted, init_empty_weights(include_buffers=False), source)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_placeholder(parameter), requires_grad=False))
    model.tie_weights()
    return model


def _part_of(weight_name: str, towers: Sequence[str]) -> str:
    """Return the name of the module that a weight is loaded with: its tower, its numbered layer, or its own module."""
    for tower in towers:
        if is_inside(weight_name, [tower]):
            return tower
    layer = _LAYER_PREFIX.match(weight_name)
    if layer:
        return layer[0]
    return weight_name.rpartition(".")[0]


def _placeholder(weight: torch.Tensor) -> torch.Tensor:
    """Return zeros in the weight's shape that take the memory of a single number."""
    return torch.zeros(()).expand(weight.shape)
