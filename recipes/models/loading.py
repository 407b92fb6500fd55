"""The one place that decides which of transformers' classes a model is, with its weights or without."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.compat.models import quantizable_layers, stored_quantization, unsharded
from recipes.core.errors import UserError, first_line
from recipes.core.run import BaseModel
from recipes.models.adapters import ADAPTER_WEIGHTS
from recipes.models.hub import files_of, reading_model, weight_files
from recipes.models.prequantized import check_stored_form, only_for_serving, quantizer_of
from recipes.models.towers import decoder_of, detach_towers, is_inside, towers_of
from recipes.system.garbage import collect_as_usual

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_model(source: BaseModel, **arguments: Any) -> PreTrainedModel:
    """With only those of a wrapper's towers that `source` asks for. `arguments` are those of `from_pretrained`."""
    from safetensors import SafetensorError

    collect_as_usual()
    try:
        with reading_model(source.name, source.revision, has_own_code=arguments["trust_remote_code"]):
            config, arguments["output_loading_info"] = model_config(source, arguments["trust_remote_code"]), True
            if source.vision != "dropped" and (asked := arguments.get("quantization_config")):
                shape = empty_model(config, arguments["trust_remote_code"], source=source)
                _quantize_only(asked, shape, _of_the_text(shape))
            stored = stored_quantization(config)
            if stored_in := stored and stored.get("quant_method", "4 bits"):
                model, loading = _from_quantized_files(source, config, arguments)
            else:
                model, loading = _model_class(config, source).from_pretrained(source.name, **arguments)
    except SafetensorError as error:
        raise UserError(
            f"the weights of {source.name} are damaged: {first_line(error)}. Copy or download it again."
        ) from error
    if missing := sorted(loading["missing_keys"]):  # transformers would fill them with random numbers
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        if stored_in:
            raise only_for_serving(source.name, f"{stored_in}, under names that transformers does not know")
        raise UserError(
            f"{source.name} has no weights for {missing[0]}{more}. "
            "Restore it from a copy, or name a model that was saved whole, as a causal language model."
        )
    if source.resized_to:  # the adapter brings their values
        model.resize_token_embeddings(source.resized_to, mean_resizing=False)
    if model.base_model is model and decoder_of(model) is not model:  # TRL's head takes the states from `base_model`
        vars(model)[model.base_model_prefix] = decoder_of(model)
    if not source.keeps_towers:
        detach_towers(model, source.vision)
    if source.vision != "dropped" and not getattr(model, "vision_towers", None):
        raise UserError(f"{source.adapter or source.name} is of a language model alone, so it takes no images.")
    return model


def _from_quantized_files(source: BaseModel, config: Any, arguments: dict[str, Any]) -> tuple[PreTrainedModel, Any]:
    """transformers would let the files choose the quantization. So it gets plain tensors, one at a time."""
    import torch
    from transformers import GenerationConfig
    from transformers.integrations import is_deepspeed_zero3_enabled

    from recipes.compat.stored_weights import StoredWeights
    from recipes.compat.weight_files import WeightFiles, as_state_dict

    if arguments.get("dtype", "auto") == "auto":  # it is a copy in any case, which fp32 would make twice as large
        arguments["dtype"] = config.dtype or torch.bfloat16
    asked, is_by_layer = arguments.get("quantization_config"), quantizer_of(stored_quantization(config))
    del config.quantization_config
    folder, shape = files_of(source), empty_model(config, arguments["trust_remote_code"], source=source)
    if asked and is_by_layer:  # its own list may have the names of another version of transformers
        usual = [name for name, _ in quantizable_layers(shape)]
        _quantize_only(
            asked, shape, set(usual).difference(StoredWeights(weight_files(folder), shape).unquantized(usual))
        )
    weights = as_state_dict(WeightFiles(weight_files(folder)), keeps_4_bits=bool(asked))
    if is_deepspeed_zero3_enabled():  # whose loader takes only tensors
        weights = {key: weight.to("cpu", arguments["dtype"]) for key, weight in weights.items()}
    if (folder / "generation_config.json").is_file():
        arguments["generation_config"] = GenerationConfig.from_pretrained(folder)
    model, loading = type(shape).from_pretrained(None, config=shape.config, state_dict=weights, **arguments)
    model.name_or_path = model.config.name_or_path = source.name
    return model, loading


def _of_the_text(shape: PreTrainedModel) -> set[str]:
    towers = towers_of(shape)
    return {name for name, _ in quantizable_layers(shape) if not is_inside(f"{name}.", towers)}


def _quantize_only(settings: Any, shape: PreTrainedModel, layers: set[str]) -> None:
    others = {name for name, module in shape.named_modules() if hasattr(module, "weight")} - layers
    settings.llm_int8_skip_modules = [f"{re.escape(name)}$" for name in sorted(others)]


def empty_model(
    config: Any, trusted: bool, place: AbstractContextManager[Any] | None = None, source: BaseModel | None = None
) -> PreTrainedModel:
    """In fp32 on the meta device, unless it is made in another `place`."""
    import torch

    with place or torch.device("meta"), unsharded():
        return _model_class(config, source).from_config(config, dtype=torch.float32, trust_remote_code=trusted)


def model_config(model: BaseModel, trusted: bool) -> Any:
    from transformers import AutoConfig

    with reading_model(model.name, model.revision, has_own_code=trusted):
        return AutoConfig.from_pretrained(model.name, revision=model.revision, trust_remote_code=trusted)


def _model_class(config: Any, source: BaseModel | None) -> Any:
    """The class in which it is published, unless an adapter or a checkpoint has the names of its text alone."""
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForCausalLM
    is_causal = source and (source.keeps_towers or (source.adapter and _names_no_wrapper(source.adapter)))
    return (
        AutoModelForCausalLM
        if is_causal and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        else AutoModelForImageTextToText
    )


def _names_no_wrapper(adapter: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError), safe_open(adapter / ADAPTER_WEIGHTS, "pt") as stored:
        return not any(".language_model." in name for name in stored.keys())  # noqa: SIM118
    return False  # whatever loads it will say that it is damaged


def causal_config(name: str, revision: str | None, stored: dict[str, Any], trust_remote_code: bool) -> Any:
    """Refuses a model that `load_model` could not load, or that could not be trained."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    model_type = stored.get("model_type")
    brings_code = "AutoModelForCausalLM" in stored.get("auto_map", {})
    if model_type not in CONFIG_MAPPING and not brings_code:
        raise UserError(f"transformers does not know {name}'s model type, {model_type}. A newer version may.")
    if model_type not in CONFIG_MAPPING and not trust_remote_code:
        raise UserError(
            f"{name} needs code of its own to run. Read it, then allow it with model.trust_remote_code=true."
        )
    try:
        config = model_config(BaseModel(name, revision, digest=""), trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"the config of {name} cannot be loaded: {first_line(error)}") from error

    # BERT and its kin are listed as causal too, for use as a decoder, but their weights look both ways.
    is_encoder = model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not stored.get("is_decoder")
    is_causal = model_type in {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES} or (
        brings_code and trust_remote_code
    )
    if not is_causal or is_encoder or config.is_encoder_decoder:
        raise UserError(
            f"{name} is a {model_type} model, not a causal language model. "
            "Name one that predicts the next token, such as a Llama, Qwen or GPT."
        )
    check_stored_form(name, stored_quantization(config))
    return config
