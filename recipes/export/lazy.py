"""A real model, with PEFT's real adapter, whose weights are in memory only one part at a time.

A part is a layer, a tower or another module. While it is away, each of its weights is a single zero that is
stretched to the right shape. Unlike the meta device, that leaves the adapter and the buffers where they can compute.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from pathlib import Path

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
from recipes.core.quantizer import Quantizer
from recipes.core.run import BaseModel
from recipes.models.adapters import loadable, loading_whole, vocabulary_layers
from recipes.models.experts import stacks_of
from recipes.models.hub import cache_only, files_of, weight_files
from recipes.models.loading import empty_model, model_config
from recipes.models.prequantized import quantizer_of
from recipes.models.storage import Storage
from recipes.models.towers import is_inside, towers_of
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import adapter_config, reading_result
from recipes.terminal.progress import report_progress

_LAYER = re.compile(r".+?\.\d+(?=\.)")


class LazyModel:
    """It computes in fp32. Given a storage, the weights that it quantizes have the values that come back from it.

    A checkpoint has only what training held. The other towers, and the names on the hub, come from `began_as`.
    """

    def __init__(
        self,
        source: BaseModel,
        tokens: AddedTokens,
        *,
        trusted: bool,
        storage: Storage | None = None,
        began_as: BaseModel | None = None,
    ) -> None:
        self._source, self._tokens, self._storage = source, tokens, storage
        config = model_config(source, trusted)
        text = config.get_text_config()
        text.vocab_size = source.resized_to or tokens.rows_needed(text.vocab_size)
        if hasattr(text, "rescale_every"):  # RWKV would divide its weights in place when it is evaluated
            text.rescale_every = 0
        self.model = empty_model(config, trusted, init_empty_weights(include_buffers=False), source)
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(_absent(parameter), requires_grad=False))
        self.model.tie_weights()

        # By the names that they have without an adapter. Tied ones are one object.
        self.weights: dict[str, torch.Tensor] = self.model.state_dict(keep_vars=True)
        self.parts: dict[str, list[str]] = defaultdict(list)
        towers = towers_of(self.model)
        for name in self.weights:
            tower = next((tower for tower in towers if is_inside(name, [tower])), None)
            self.parts[tower or (layer[0] if (layer := _LAYER.match(name)) else name.rpartition(".")[0])].append(name)
        with reading_result(source.name):
            self._stores = [StoredWeights(weight_files(files_of(one)), self.model) for one in (source, began_as) if one]
        self.stored = self._stores[-1]
        quantizer = storage.quantizer if storage else Quantizer()
        layers = dict(quantizable_layers(self.model) if quantizer.quantizes else ())
        spared = self.stored.unquantized(layers) if quantizer_of(stored_quantization(config)) else ()
        quantized = {f"{name}.weight": isinstance(one, Conv1D) for name, one in layers.items() if name not in spared}
        quantized |= dict.fromkeys(stacks_of(self.model) if quantizer.covers_experts else (), False)
        self._is_transposed = {
            name: is_transposed
            for name, is_transposed in quantized.items()
            if not (is_inside(name, towers) or self.stored.is_4_bit_layer(name))
        }
        self._of_adapter: dict[torch.Tensor, torch.Tensor] = {}
        self._start: str | None = None
        if source.adapter:
            with reading_result(source.adapter), loadable(source.adapter, self._embeddings) as files:
                self._start = self._add_adapter(files)
        self.model.eval().requires_grad_(False)

    @contextmanager
    def loaded(self, part: str, dtype: torch.dtype = torch.float32) -> Iterator[None]:
        parameters = [self.weights[name] for name in self.parts[part] if isinstance(self.weights[name], nn.Parameter)]
        _give_back_freed_memory()
        try:
            with reading_result(self._source.name):
                self._load(self.parts[part], dtype)
            if self._start:
                self._take_out_start(part)
            yield
        finally:
            for parameter in parameters:
                parameter.data = _absent(parameter)

    def is_adapted(self, part: str) -> bool:
        modules = self.model.get_submodule(part).modules()
        return any(type(module).__module__.startswith("peft.") for module in modules)

    def current(self, name: str) -> torch.Tensor:
        """What the model has under that name now, which after a merge may be another tensor."""
        return attrgetter(name)(self.model).data

    def logits(self, rows: Sequence[Sequence[int]], activity: str, **images: torch.Tensor) -> torch.Tensor:
        """Shorter rows are padded at their end, which no earlier token sees."""
        ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True)

        def enter(number: int, part: str, loading: ExitStack, *_: object) -> None:
            report_progress(activity, number / len(self.parts))
            loading.enter_context(self.loaded(part))

        with torch.no_grad(), ExitStack() as hooks:
            for number, part in enumerate(self.parts):
                module, loading = self.model.get_submodule(part), hooks.enter_context(ExitStack())
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, number, part, loading)))
                hooks.enter_context(module.register_forward_hook(functools.partial(_leave, loading)))
            return self.model(input_ids=ids, use_cache=False, **images).logits

    def _load(self, names: list[str], dtype: torch.dtype) -> None:
        missing = {name for name in names if isinstance(self.weights[name], nn.Parameter)}
        for name in names:
            twins = [name, *(other for other, weight in self.weights.items() if weight is self.weights[name])]
            if (own := self._of_adapter.get(self.weights[name])) is not None:
                self.weights[name].data = own.to(dtype, copy=True)
                missing.discard(name)
            elif found := next(((store, other) for store in self._stores for other in twins if other in store), None):
                store, stored = found
                for target, value in store.read(stored, dtype if name in missing else torch.float32):
                    target = name if target == stored else target
                    self.weights[target].data = self._as_trained(target, value)
                    missing.discard(target)
        if missing:
            raise ValueError(f"it has no weights for {min(missing)}")

    def _as_trained(self, name: str, value: torch.Tensor) -> torch.Tensor:
        shape = self.weights[name].shape
        if self._source.resized_to and value.shape[1:] == shape[1:] and shape[0] == self._source.resized_to:
            value = torch.cat([value[: shape[0]], value.new_zeros(max(0, shape[0] - len(value)), *shape[1:])])
        if self._tokens.ids and value.shape[1:] == shape[1:] and value.shape[:1] < shape[:1]:
            rows, value = len(value), torch.cat([value, value.new_empty(shape[0] - len(value), *shape[1:])])
            self._tokens.start_rows(value, rows)
        if value.shape != shape:
            raise ValueError(f"{name} has the shape {list(value.shape)}, where config.json has {list(shape)}")
        if self._storage and name in self._is_transposed:
            turn = torch.t if self._is_transposed[name] else torch.detach
            return turn(self._storage.round_trip(turn(value))).float().contiguous()
        return value

    def _embeddings(self) -> torch.Tensor:
        with self.loaded(vocabulary_layers(self.model)[0]):
            return self.model.get_input_embeddings().weight.data

    def _add_adapter(self, files: Path) -> str | None:
        """Returns its start, if that took a part out of the base weights."""
        config = adapter_config(files)
        start = str(config.init_lora_weights).lower()
        if (
            start in ("loftq", "corda", "astra", "lora_ga")
            or config.layer_replication
            or config.alora_invocation_tokens
        ):
            raise UserError(f"this kind of adapter cannot be merged. Load {self._source.adapter} with PEFT instead.")
        takes_a_part = start in ("pissa", "olora")
        config.init_lora_weights = True if takes_a_part else config.init_lora_weights
        hook = self.model.register_load_state_dict_pre_hook(self._set_aside)
        with hook, cache_only(), loading_whole(self._source.adapter or files):
            PeftModel.from_pretrained(self.model, str(files), config=config, torch_device="cpu")
        return start if takes_a_part else None

    def _set_aside(self, model: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
        """An adapter's file may have weights of the base model too, such as its biases, which have no room yet."""
        ours, places = set(self.weights.values()), model.state_dict(prefix=prefix, keep_vars=True)
        self._of_adapter = {places[key]: state.pop(key) for key in list(state) if places.get(key) in ours}

    def _take_out_start(self, part: str) -> None:
        """PEFT computes it from the weights, and puts it in the place of the trained adapter."""
        for layer in self.model.get_submodule(part).modules():
            if isinstance(layer, LoraLayer):
                factors = [factor["default"].weight for factor in (layer.lora_A, layer.lora_B)]
                trained = [factor.data.clone() for factor in factors]
                layer.olora_init("default") if self._start == "olora" else layer.pissa_init("default", self._start)
                factors[0].data, factors[1].data = trained
        for name in self._is_transposed.keys() & self.parts[part]:
            self.weights[name].data = self._as_trained(name, self.weights[name].data)


def _absent(weight: torch.Tensor) -> torch.Tensor:
    return torch.zeros(()).expand(weight.shape)


def _give_back_freed_memory() -> None:
    """glibc keeps freed blocks of under 32 MiB for itself, and over a merge they come to several layers."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _leave(loading: ExitStack, *_: object) -> None:
    loading.close()
