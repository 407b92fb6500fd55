"""The tensors in a model's files, by their stored names. One that is stored quantized is dequantized as it is read."""

from __future__ import annotations

import functools
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from recipes.core.errors import UserError

Read = Callable[[torch.dtype], Tensor]
_BLOCK = 1 << 22  # numbers
_FP8_BLOCK = (128, 128)
_OF_4_BITS = re.compile(r"(.+)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__[nf][fp]4)")
_OF_FP8 = re.compile(r"(.+)_scale(_inv)?")
_OF_OTHER_KERNELS = re.compile(r".+[._](activation_scale|input_scale(_ub)?|weight_format|[kv]_scale)")
_NO_LINEAR_LAYER = re.compile(r"\.experts\.\d+\.|\.(gate|router)\.weight$|lm_head\.weight$")  # none that we quantize
_OF_CONV1D = ("gpt2", "openai-gpt")  # bitsandbytes stores their weights transposed


class WeightFiles:
    def __init__(self, files: list[Path]) -> None:
        self._files = {key: file for file in files for key in _keys(file)}
        self.reads: dict[str, Read] = {key: functools.partial(self._read, key) for key in self._files}
        self._four_bits: dict[str, dict[str, str]] = {}  # for each such weight, the keys of its scales
        config = json.loads((files[0].parent / "config.json").read_bytes())
        self._is_transposed = config.get("model_type") in _OF_CONV1D
        if quantization := config.get("quantization_config"):
            self._dequantize(quantization)

    def is_quantized(self, key: str) -> bool:
        return key in self._four_bits or f"{key.removesuffix('.weight')}.SCB" in self._files

    def is_4_bit_layer(self, key: str) -> bool:
        """Whether a quantized model takes it bit for bit."""
        return key in self._four_bits and not _NO_LINEAR_LAYER.search(key)

    def packed(self, key: str, device: Any) -> Tensor:
        from bitsandbytes.nn import Params4bit

        scales = {name: self._read(stored, None) for name, stored in self._four_bits[key].items()}
        bits = self._read(key, None).view(torch.uint8).view(-1, 1)  # it may be stored as floats, for FSDP
        return Params4bit.from_prequantized(bits, scales, device=device)

    def _dequantize(self, quantization: dict[str, Any]) -> None:
        plain = dict(self.reads)
        for key in self._files:
            if found := _OF_4_BITS.fullmatch(key):
                self._four_bits.setdefault(found[1], {})[found[2]] = key
                self.reads[found[1]] = functools.partial(self._from_4_bits, found[1])
            elif key.endswith(".SCB"):
                weight = key.replace(".SCB", ".weight")
                self.reads[weight] = functools.partial(self._from_int8, weight, key)
            elif key.endswith("_scales") and (weight := key.removesuffix("_scales")) + "_blocks" in self._files:
                self.reads[weight] = functools.partial(self._from_mxfp4, weight)
                del self.reads[f"{weight}_blocks"]
            elif (found := _OF_FP8.fullmatch(key)) and found[1] in self._files:
                self.reads[found[1]] = functools.partial(self._from_fp8, found[1], key, _fp8_block(quantization))
            elif not _OF_OTHER_KERNELS.fullmatch(key):
                continue
            del self.reads[key]
        for key in (key for key, read in plain.items() if self.reads.get(key) is read):
            if (stored := _mapped(file := self._files[key], key).dtype).itemsize == 1 and stored != torch.bool:
                raise UserError(f"{file} has {key} in {stored}, with scales of an unknown form. Name the original.")

    def _from_4_bits(self, key: str, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        packed = self.packed(key, "cpu")
        packed.quant_state.dtype = dtype
        return self._upright(dequantize_4bit(packed.data, packed.quant_state))

    def _from_int8(self, key: str, scales: str, dtype: torch.dtype) -> Tensor:
        return self._upright((self._read(key, None) * (self._read(scales, torch.float32)[:, None] / 127)).to(dtype))

    def _from_mxfp4(self, key: str, dtype: torch.dtype) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = (self._read(f"{key}_{part}", None) for part in ("blocks", "scales"))
        return convert_moe_packed_tensors(blocks, scales, dtype=dtype, rows_per_chunk=_BLOCK)

    def _from_fp8(self, key: str, of_scales: str, block: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A scale is for the whole weight, for a row or for a block. A byte is a power of two."""
        weight, scales = self._read(key, torch.float32), torch.atleast_2d(self._read(of_scales, None))
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        for side, size in zip((-2, -1), block, strict=True):
            if scales.shape[side] not in (1, weight.shape[side]):
                scales = scales.repeat_interleave(size, side).narrow(side, 0, weight.shape[side])
        return weight.mul_(scales).to(dtype)

    def _upright(self, weight: Tensor) -> Tensor:
        return weight.T.contiguous() if self._is_transposed else weight

    def _read(self, key: str, dtype: torch.dtype | None) -> Tensor:
        """Block by block from a file that is mapped anew for each, so that the pages that were read do not pile up."""
        stored = _mapped(file := self._files[key], key)
        copied = torch.empty(stored.shape, dtype=dtype if dtype and stored.is_floating_point() else stored.dtype)
        if file.suffix != ".safetensors":
            return copied.copy_(stored)
        for start in range(0, copied.numel(), _BLOCK):
            copied.view(-1)[start : start + _BLOCK] = _mapped(file, key).view(-1)[start : start + _BLOCK]
        return copied


def as_state_dict(files: WeightFiles, *, keeps_4_bits: bool) -> dict[str, Any]:
    """For `from_pretrained`, which slices each value only when its turn comes, and then moves and casts it."""
    return {key: _Unread(files, key, keeps_4_bits and files.is_4_bit_layer(key)) for key in files.reads}


class _Unread:
    def __init__(self, files: WeightFiles, key: str, stays_packed: bool) -> None:
        self._files, self._key, self._stays_packed = files, key, stays_packed

    def __getitem__(self, whole: Any) -> _Unread:
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        if self._stays_packed:
            return self._files.packed(self._key, device)
        return self._files.reads[self._key](dtype).to(device)


def _fp8_block(quantization: dict[str, Any]) -> tuple[int, ...]:
    of_groups = (group["weights"].get("block_structure") for group in quantization.get("config_groups", {}).values())
    return tuple(quantization.get("weight_block_size") or next(filter(None, of_groups), _FP8_BLOCK))


def _keys(file: Path) -> list[str]:
    if file.suffix != ".safetensors":
        return list(_unpickled(file))
    with safe_open(file, "pt") as tensors:
        return tensors.keys()


def _mapped(file: Path, key: str) -> Tensor:
    if file.suffix != ".safetensors":
        return _unpickled(file)[key]
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(key)


def _unpickled(file: Path) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
