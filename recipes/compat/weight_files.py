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

Read = Callable[[torch.dtype], Tensor]  # reads one tensor, in the given dtype
_NUMBERS_AT_ONCE = 1 << 22
_DEFAULT_FP8_BLOCK = (128, 128)
# The keys of tensors that describe a quantized weight. In the first two patterns, group 1 is the weight's key.
_4_BIT_STATE_KEY = re.compile(r"(.+)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__[nf][fp]4)")
_FP8_SCALE_KEY = re.compile(r"(.+)_scale(_inv)?")
_OTHER_KERNELS_KEY = re.compile(r".+[._](activation_scale|input_scale(_ub)?|weight_format|[kv]_scale)")
# Weights that are not those of a linear layer that we quantize.
_NOT_A_QUANTIZED_LAYER = re.compile(r"\.experts\.\d+\.|\.(gate|router)\.weight$|lm_head\.weight$")
_CONV1D_FAMILIES = ("gpt2", "openai-gpt")  # bitsandbytes stores their weights transposed


class WeightFiles:
    """A model's weight files. `reads` maps each weight's stored name, its key, to a function that reads the weight."""

    def __init__(self, files: list[Path]) -> None:
        """List the tensors in the files, and find out from the `config.json` beside them whether any are quantized."""
        self._file_of: dict[str, Path] = {}
        for file in files:
            self._file_of.update(dict.fromkeys(_keys(file), file))
        self.reads: dict[str, Read] = {key: functools.partial(self._read, key) for key in self._file_of}
        # For each 4-bit weight, the key of each tensor of its quantization state, by bitsandbytes' name for that.
        self._4_bit_states: dict[str, dict[str, str]] = {}

        config = json.loads((files[0].parent / "config.json").read_bytes())
        self._is_transposed = config.get("model_type") in _CONV1D_FAMILIES
        quantization = config.get("quantization_config")
        if quantization:
            self._dequantize_on_read(quantization)

    def is_quantized(self, key: str) -> bool:
        """Return whether this weight is stored in bitsandbytes' 4 or 8 bits."""
        int8_scales_key = key.removesuffix(".weight") + ".SCB"
        return key in self._4_bit_states or int8_scales_key in self._file_of

    def is_4_bit_layer(self, key: str) -> bool:
        """Return whether this weight is stored in 4 bits that a quantized model takes over unchanged."""
        return key in self._4_bit_states and not _NOT_A_QUANTIZED_LAYER.search(key)

    def packed(self, key: str, device: Any) -> Tensor:
        """Read a 4-bit weight onto the device as a parameter of bitsandbytes, without dequantizing it."""
        from bitsandbytes.nn import Params4bit

        state = {name: self._read(state_key, None) for name, state_key in self._4_bit_states[key].items()}
        bits = self._read(key, None).view(torch.uint8).view(-1, 1)  # it may be stored as floats, for FSDP
        return Params4bit.from_prequantized(bits, state, device=device)

    def _dequantize_on_read(self, quantization: dict[str, Any]) -> None:
        """Change `reads` so that it dequantizes each quantized weight, and no longer lists the weights' scales.

        Raise a `UserError` if a weight of one byte a number is left over, since its scales were not recognized.
        """
        plain_reads = dict(self.reads)
        for key in self._file_of:
            if self._use_as_scales(key, quantization) or _OTHER_KERNELS_KEY.fullmatch(key):
                del self.reads[key]

        for key, plain_read in plain_reads.items():
            if self.reads.get(key) is not plain_read:
                continue
            file = self._file_of[key]
            dtype = _mapped(file, key).dtype
            if dtype.itemsize == 1 and dtype != torch.bool:
                raise UserError(
                    f"{file} has {key} in {dtype}, with scales of an unknown form. "
                    "Name the original, unquantized model instead."
                )

    def _use_as_scales(self, key: str, quantization: dict[str, Any]) -> bool:
        """If this tensor holds the scales of a weight, make `reads` dequantize that weight with it, and return True."""
        match = _4_BIT_STATE_KEY.fullmatch(key)
        if match:
            weight, state_name = match.groups()
            self._4_bit_states.setdefault(weight, {})[state_name] = key
            self.reads[weight] = functools.partial(self._from_4_bits, weight)
            return True

        if key.endswith(".SCB"):
            weight = key.replace(".SCB", ".weight")
            self.reads[weight] = functools.partial(self._from_int8, weight, key)
            return True

        weight = key.removesuffix("_scales")
        if key.endswith("_scales") and f"{weight}_blocks" in self._file_of:
            self.reads[weight] = functools.partial(self._from_mxfp4, weight)
            del self.reads[f"{weight}_blocks"]
            return True

        match = _FP8_SCALE_KEY.fullmatch(key)
        if match and match[1] in self._file_of:
            weight = match[1]
            self.reads[weight] = functools.partial(self._from_fp8, weight, key, _fp8_block(quantization))
            return True
        return False

    def _from_4_bits(self, key: str, dtype: torch.dtype) -> Tensor:
        """Read and dequantize a weight that is stored in bitsandbytes' 4 bits."""
        from bitsandbytes.functional import dequantize_4bit

        packed = self.packed(key, "cpu")
        packed.quant_state.dtype = dtype
        return self._undo_transposing(dequantize_4bit(packed.data, packed.quant_state))

    def _from_int8(self, key: str, scales_key: str, dtype: torch.dtype) -> Tensor:
        """Read and dequantize a weight in bitsandbytes' 8 bits, where a row's scale is what 127 stands for."""
        row_scales = self._read(scales_key, torch.float32)[:, None] / 127
        return self._undo_transposing((self._read(key, None) * row_scales).to(dtype))

    def _from_mxfp4(self, key: str, dtype: torch.dtype) -> Tensor:
        """Read and dequantize a stack of experts that is stored in MXFP4, as blocks and their scales."""
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks = self._read(f"{key}_blocks", None)
        scales = self._read(f"{key}_scales", None)
        return convert_moe_packed_tensors(blocks, scales, dtype=dtype, rows_per_chunk=_NUMBERS_AT_ONCE)

    def _from_fp8(self, key: str, scales_key: str, block: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Read and dequantize an FP8 weight. It has one scale in all, one for each row, or one for each `block`."""
        weight = self._read(key, torch.float32)
        scales = torch.atleast_2d(self._read(scales_key, None))
        is_exponent = scales.dtype == torch.uint8  # a byte stands for a power of two
        scales = scales.float()
        if is_exponent:
            scales = (scales - 127).exp2()

        for dim, block_size in zip((-2, -1), block, strict=True):
            if scales.shape[dim] not in (1, weight.shape[dim]):
                scales = scales.repeat_interleave(block_size, dim).narrow(dim, 0, weight.shape[dim])
        return weight.mul_(scales).to(dtype)

    def _undo_transposing(self, weight: Tensor) -> Tensor:
        """Transpose a dequantized weight back, if it is of a family whose weights bitsandbytes stores transposed."""
        if self._is_transposed:
            return weight.T.contiguous()
        return weight

    def _read(self, key: str, dtype: torch.dtype | None) -> Tensor:
        """Return a copy of a stored tensor. If it holds floats and a `dtype` is given, the copy is in that dtype.

        A safetensors file is copied in blocks, and mapped anew for each, so that the pages read do not pile up.
        """
        file = self._file_of[key]
        stored = _mapped(file, key)
        if dtype is None or not stored.is_floating_point():
            dtype = stored.dtype
        copied = torch.empty(stored.shape, dtype=dtype)
        if file.suffix != ".safetensors":
            return copied.copy_(stored)

        for start in range(0, copied.numel(), _NUMBERS_AT_ONCE):
            block = slice(start, start + _NUMBERS_AT_ONCE)
            copied.view(-1)[block] = _mapped(file, key).view(-1)[block]
        return copied


def as_state_dict(files: WeightFiles, *, keeps_4_bits: bool) -> dict[str, Any]:
    """Return a state dict for `from_pretrained` whose weights are read only when their turn comes.

    With `keeps_4_bits`, linear layers that are stored in 4 bits stay packed. All other weights are dequantized.
    """
    state_dict = {}
    for key in files.reads:
        stays_packed = keeps_4_bits and files.is_4_bit_layer(key)
        state_dict[key] = _LazyWeight(files, key, stays_packed)
    return state_dict


class _LazyWeight:
    """Stands in for a tensor in `from_pretrained`, which takes `weight[...]` and then moves and casts it with `to`."""

    def __init__(self, files: WeightFiles, key: str, stays_packed: bool) -> None:
        self._files = files
        self._key = key
        self._stays_packed = stays_packed

    def __getitem__(self, whole: Any) -> _LazyWeight:
        """Return this object, still unread. transformers only ever asks for the whole tensor."""
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        """Read the weight now, and return it on the device."""
        if self._stays_packed:
            return self._files.packed(self._key, device)
        return self._files.reads[self._key](dtype).to(device)


def _fp8_block(quantization: dict[str, Any]) -> tuple[int, ...]:
    """Return the rows and columns of the block of weights that share an FP8 scale, from a `quantization_config`."""
    if quantization.get("weight_block_size"):
        return tuple(quantization["weight_block_size"])
    for group in quantization.get("config_groups", {}).values():
        block = group["weights"].get("block_structure")
        if block:
            return tuple(block)
    return _DEFAULT_FP8_BLOCK


def _keys(file: Path) -> list[str]:
    """Return the names of the tensors in a safetensors file or in a file that torch pickled."""
    if file.suffix != ".safetensors":
        return list(_unpickled(file))
    with safe_open(file, "pt") as tensors:
        return tensors.keys()


def _mapped(file: Path, key: str) -> Tensor:
    """Return one of a file's tensors, mapped into memory rather than read wherever the format allows that."""
    if file.suffix != ".safetensors":
        return _unpickled(file)[key]
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(key)


def _unpickled(file: Path) -> dict[str, Tensor]:
    """Load the tensors of a file that torch pickled, without running its code. Only the zip format can be mapped."""
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
