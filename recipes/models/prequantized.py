"""Models that are stored quantized: which of them can be trained, and what to name instead of the others."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipes.core.errors import UserError

# The stored forms that are dequantized on loading. The last is compressed-tensors' name for FP8.
_DEQUANTIZED_FORMS = ("mxfp4", "fp8", "fbgemm_fp8", "float-quantized")
# The end of a quantized model's name, from the word that marks it as quantized.
_QUANTIZED_SUFFIX = re.compile(
    r"[-_.](gptq|awq|gguf|exl\d|mlx|autoround|quantized|nvfp4|w\d+a\d+|int[48]|[48]bit)\b.*", re.IGNORECASE
)
_GGUF_NAME = re.compile(r"[-_.]gguf(:\w+)?$", re.IGNORECASE)


def quantizer_of(quantization: Mapping[str, Any]) -> str | None:
    """Return the name of our quantizer that trains a model with this stored quantization config as it is.

    Return None for any form but bitsandbytes', since those forms must be dequantized.
    """
    if quantization.get("load_in_4bit"):
        return "nf4"
    if quantization.get("load_in_8bit"):
        return "int8"
    return None


def check_stored_form(name: str, quantization: Mapping[str, Any]) -> None:
    """Refuse a model that is stored in a quantized form which we can neither train as it is nor dequantize."""
    if not quantization or quantizer_of(quantization):
        return
    method = quantization.get("quant_method")
    if method in _DEQUANTIZED_FORMS or quantization.get("format") in _DEQUANTIZED_FORMS:
        return
    raise cannot_train_error(name, str(method or "a quantized form"))


def check_not_gguf(name: str) -> None:
    """Refuse a folder whose only weights are GGUF files, and a file or hub id whose name says that it is GGUF."""
    path = Path(name)
    if path.is_dir():
        if any(path.glob("*.gguf")) and not any(path.glob("*.safetensors")):
            raise cannot_train_error(name, "GGUF")
    elif _GGUF_NAME.search(name):
        raise cannot_train_error(name, "GGUF")


def cannot_train_error(name: str, form: str) -> UserError:
    """Return the error for a model that is stored in a form meant only for serving, with a guess at its original."""
    fix = "Name the model that it was made from"
    own_name = Path(name).name
    original_name = _QUANTIZED_SUFFIX.sub("", own_name)
    if original_name != own_name:
        fix += f", probably {original_name}"
    return UserError(
        f"{name} is stored in {form}, which cannot be trained. {fix}: its card gives that as base_model. "
        "With quantization=nf4, that one trains in 4 bits."
    )
