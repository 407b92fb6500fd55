"""Models that are stored quantized: which of them can be trained, and what to name instead of the others."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipes.core.errors import UserError

_DEQUANTIZED = ("mxfp4", "fp8", "fbgemm_fp8", "float-quantized")  # the last is compressed-tensors' name for FP8
_MARKS = re.compile(r"[-_.](gptq|awq|gguf|exl\d|mlx|autoround|quantized|nvfp4|w\d+a\d+|int[48]|[48]bit)\b.*", re.I)


def quantizer_of(quantization: Mapping[str, Any]) -> str | None:
    """The name of ours that trains it as it is. Any other stored form is dequantized."""
    return "nf4" if quantization.get("load_in_4bit") else "int8" if quantization.get("load_in_8bit") else None


def check_stored_form(name: str, quantization: Mapping[str, Any]) -> None:
    method = quantization.get("quant_method")
    is_known = quantizer_of(quantization) or method in _DEQUANTIZED or quantization.get("format") in _DEQUANTIZED
    if quantization and not is_known:
        raise only_for_serving(name, str(method or "a quantized form"))


def check_not_gguf(name: str) -> None:
    path = Path(name)
    has_only_those = path.is_dir() and any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
    if has_only_those or (not path.is_dir() and re.search(r"[-_.]gguf(:\w+)?$", name, re.I)):
        raise only_for_serving(name, "GGUF")


def only_for_serving(name: str, form: str) -> UserError:
    original = _MARKS.sub("", own := Path(name).name)
    return UserError(
        f"{name} is stored in {form}, which cannot be trained. Name the model that it was made "
        f"from{f', probably {original}' * (original != own)}: its card gives that as base_model. "
        "With quantization=nf4, that one trains in 4 bits."
    )
