"""Folds the adapter into the weights, part by part and in fp32, and writes them out as safetensors."""

from __future__ import annotations

import json
from collections.abc import Container
from pathlib import Path

import torch
import xxhash
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from torch import nn

from recipes.export.lazy import LazyModel
from recipes.models.storage import update_after_rounding
from recipes.terminal.progress import report_progress

_LARGEST_SHARD = 5 * 10**9
_SAMPLE_STRIDE = 97  # a prime, so that a sample meets every row and column


def write_merged(lazy: LazyModel, folder: Path, dtype: torch.dtype) -> float | None:
    """Uses the model up. Returns the share of the adapter's change that outlives the rounding, if there is one."""
    sizes = [file.stat().st_size for file in lazy.stored.files]
    shards = _Shards(folder, min(_LARGEST_SHARD, max(sizes)) if sizes[1:] else _LARGEST_SHARD)
    ties, rounding = _Ties(lazy), Rounding(dtype)
    for number, (part, names) in enumerate(lazy.parts.items()):
        report_progress("merging", number / len(lazy.parts))
        shards.start_another_if_full(sum(lazy.weights[name].numel() for name in names) * dtype.itemsize)
        before, merged = merged_part(lazy, part, torch.float32 if lazy.is_adapted(part) else dtype)
        for name in names:
            rounding.note(before[name], sample_of(merged[name]))
            merged[name] = merged[name].to(dtype) if isinstance(lazy.weights[name], nn.Parameter) else merged[name]
            if ties.is_written_already(name, merged[name]):
                del merged[name]
        shards.add(lazy.stored.as_stored(merged))
        del merged
    for name, read in lazy.stored.unused.items():
        shards.start_another_if_full((tensor := read(dtype)).nbytes)
        shards.add({name: tensor})
    shards.close()

    config = lazy.model.config
    vars(config).pop("quantization_config", None)
    for one in (config, *(getattr(config, name) for name in config.sub_configs if getattr(config, name, None))):
        one.dtype = dtype
        if ties.have_parted:
            one.tie_word_embeddings = False
    config.architectures, config.get_text_config().use_cache = [type(lazy.model).__name__], True
    config.save_pretrained(folder)
    return rounding.share_kept


def merged_part(
    lazy: LazyModel, part: str, dtype: torch.dtype
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Use up one part's adapter. Return a sample of each of its weights as it was, and each merged weight."""
    with lazy.loaded(part, dtype):
        before = {name: sample_of(lazy.weights[name]) for name in lazy.parts[part]}
        _merge(lazy.model, part, lazy.parts)
        return before, {name: lazy.current(name) for name in lazy.parts[part]}


def _merge(model: nn.Module, name: str, parts: Container[str]) -> None:
    """What `merge_and_unload` does, for one module and those inside it that are no parts of their own."""
    module = model.get_submodule(name)
    if hasattr(module, "unload_and_optionally_merge_module"):
        model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))
    elif isinstance(module, BaseTunerLayer):
        module.merge()
        model.set_submodule(name, module.get_base_layer())
    else:
        for child, _ in list(module.named_children()):
            if (inner := f"{name}.{child}".lstrip(".")) not in parts:
                _merge(model, inner, parts)


def sample_of(weight: torch.Tensor) -> torch.Tensor:
    return weight.data.flatten()[::_SAMPLE_STRIDE].to(torch.float32, copy=True)


class Rounding:
    """Adds up, over all weights, how much of the adapter's update survives their rounding."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._kept, self._made = dtype, 0.0, 0.0

    def note(self, before: torch.Tensor, after: torch.Tensor) -> None:
        kept, made = update_after_rounding(before, after, self._dtype)
        self._kept += kept
        self._made += made

    @property
    def share_kept(self) -> float | None:
        return min(1.0, self._kept / self._made) if self._made else None


class _Ties:
    """An adapter on the embeddings alone, or on the head alone, parts what the base model ties."""

    def __init__(self, lazy: LazyModel) -> None:
        self._firsts: dict[int, str] = {}
        self._twins = {name: self._firsts.setdefault(id(weight), name) for name, weight in lazy.weights.items()}
        self._tied = {first for name, first in self._twins.items() if name != first}
        self._digests: dict[str, str] = {}
        self.have_parted = False

    def is_written_already(self, name: str, value: torch.Tensor) -> bool:
        if (first := self._twins[name]) not in self._tied:
            return False
        digest = xxhash.xxh3_128_hexdigest(value.contiguous().view(torch.uint8).numpy())
        is_same = self._digests.setdefault(first, digest) == digest
        self.have_parted |= not is_same
        return is_same and name != first


class _Shards:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._waiting: dict[str, torch.Tensor] = {}
        self._written: list[dict[str, int]] = []

    def start_another_if_full(self, size: int) -> None:
        if self._waiting and size + sum(tensor.nbytes for tensor in self._waiting.values()) > self._limit:
            self._write()

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():  # safetensors refuses a view into a stack of experts
            is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
            self._waiting[name] = (
                tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor.contiguous()
            )

    def close(self) -> None:
        """Only now is it known how many there are."""
        if self._waiting:
            self._write()
        count, files = len(self._written), dict[str, str]()
        for number, sizes in enumerate(self._written, 1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / f"{number}.shard").rename(self._folder / name)
            files |= dict.fromkeys(sizes, name)
        if count > 1:
            index = {"metadata": {"total_size": sum(sum(one.values()) for one in self._written)}, "weight_map": files}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

    def _write(self) -> None:
        self._written.append({name: tensor.nbytes for name, tensor in self._waiting.items()})
        save_file(self._waiting, self._folder / f"{len(self._written)}.shard", metadata={"format": "pt"})
        self._waiting = {}
