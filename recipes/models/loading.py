"""Loads a model, with its weights or without. Only this module decides which of transformers' classes it is."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from recipes.compat.models import quantizable_layers, stored_quantization, unsharded
from recipes.core.errors import UserError, first_line
from recipes.core.run import BaseModel
from recipes.models.adapters import ADAPTER_WEIGHTS
from recipes.models.hub import folder_of_model, reading_model, weight_files
from recipes.models.prequantized import cannot_train_error, check_stored_form, quantizer_of
from recipes.models.towers import decoder_of, detach_towers, is_inside, towers_of
from recipes.system.garbage import collect_as_usual

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_model(source: BaseModel, **arguments: Any) -> PreTrainedModel:
    """Load the model with its weights. `arguments` are those of `from_pretrained`, and must have `trust_remote_code`.

    A multimodal model keeps only those of its towers that `source` asks for.
    """
    from safetensors import SafetensorError

    collect_as_usual()
    try:
        with reading_model(source.name, source.revision, has_own_code=arguments["trust_remote_code"]):
            model, missing_keys, stored_method = _load_weights(source, arguments)
    except SafetensorError as error:
        raise UserError(
            f"the weights of {source.name} are damaged: {first_line(error)}. Copy or download it again."
        ) from error
    _check_no_weights_are_missing(source.name, missing_keys, stored_method)

    if source.resized_to:  # the adapter brings the values of the new rows
        model.resize_token_embeddings(source.resized_to, mean_resizing=False)
    if model.base_model is model and decoder_of(model) is not model:  # TRL's head takes the states from `base_model`
        vars(model)[model.base_model_prefix] = decoder_of(model)
    if not source.keeps_towers:
        detach_towers(model, source.vision)
    if source.vision != "dropped" and not getattr(model, "vision_towers", None):
        raise UserError(f"{source.adapter or source.name} is of a language model alone, so it takes no images.")
    return model


def _load_weights(source: BaseModel, arguments: dict[str, Any]) -> tuple[PreTrainedModel, list[str], str | None]:
    """Return the loaded model, the weights that its files lack, and the files' quantization method if they have one."""
    trusted = arguments["trust_remote_code"]
    config = model_config(source, trusted)
    arguments["output_loading_info"] = True

    quantization = arguments.get("quantization_config")
    if source.vision != "dropped" and quantization:  # the towers stay unquantized
        skeleton = empty_model(config, trusted, source=source)
        _quantize_only(quantization, skeleton, _quantizable_text_layers(skeleton))

    stored_method = None
    stored = stored_quantization(config)
    if stored:
        stored_method = stored.get("quant_method", "4 bits")
    if stored_method:
        model, loading_info = _load_from_quantized_files(source, config, arguments)
    else:
        model, loading_info = auto_class(config, source).from_pretrained(source.name, **arguments)
    return model, sorted(loading_info["missing_keys"]), stored_method


def _check_no_weights_are_missing(name: str, missing_keys: list[str], stored_method: str | None) -> None:
    """Refuse a model whose files lack some weights, which transformers would fill with random numbers."""
    if not missing_keys:
        return
    if stored_method:
        raise cannot_train_error(name, f"{stored_method}, under names that transformers does not know")

    missing = missing_keys[0]
    if len(missing_keys) > 1:
        missing += f" and {len(missing_keys) - 1} more"
    raise UserError(
        f"{name} has no weights for {missing}. "
        "Restore it from a copy, or name a model that was saved whole, as a causal language model."
    )


def _load_from_quantized_files(
    source: BaseModel, config: Any, arguments: dict[str, Any]
) -> tuple[PreTrainedModel, Any]:
    """Load a model whose files are quantized, and return it with transformers' loading info.

    transformers would let the files choose the quantization, in place of `arguments`. So it is given a config without
    the files' quantization, and a state dict that yields plain tensors one at a time.
    """
    import torch
    from transformers import GenerationConfig
    from transformers.integrations import is_deepspeed_zero3_enabled

    from recipes.compat.stored_weights import StoredWeights
    from recipes.compat.weight_files import WeightFiles, as_state_dict

    if arguments.get("dtype", "auto") == "auto":  # the weights are copied in any case, and fp32 would double the copy
        arguments["dtype"] = config.dtype or torch.bfloat16
    stored_quantizer = quantizer_of(stored_quantization(config))
    del config.quantization_config
    folder = folder_of_model(source)
    skeleton = empty_model(config, arguments["trust_remote_code"], source=source)

    quantization = arguments.get("quantization_config")
    if quantization and stored_quantizer:
        # Quantize the layers that are quantized in the files. The stored config lists the others too, but perhaps under
        # the names of another version of transformers.
        candidates = [name for name, _ in quantizable_layers(skeleton)]
        unquantized = StoredWeights(weight_files(folder), skeleton).unquantized(candidates)
        _quantize_only(quantization, skeleton, set(candidates).difference(unquantized))

    weights = as_state_dict(WeightFiles(weight_files(folder)), keeps_4_bits=bool(quantization))
    if is_deepspeed_zero3_enabled():  # its loader takes only real tensors
        weights = {key: weight.to("cpu", arguments["dtype"]) for key, weight in weights.items()}
    if (folder / "generation_config.json").is_file():
        arguments["generation_config"] = GenerationConfig.from_pretrained(folder)

    model, loading_info = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=weights, **arguments)
    model.name_or_path = source.name
    model.config.name_or_path = source.name
    return model, loading_info


def _quantizable_text_layers(skeleton: PreTrainedModel) -> set[str]:
    """Return the names of the layers that transformers would quantize, except those in a vision or audio tower."""
    towers = towers_of(skeleton)
    return {name for name, _ in quantizable_layers(skeleton) if not is_inside(f"{name}.", towers)}


def _quantize_only(quantization: Any, skeleton: PreTrainedModel, layers: set[str]) -> None:
    """Set a bitsandbytes config to skip every module of the model that has a weight, except `layers`."""
    others = {name for name, module in skeleton.named_modules() if hasattr(module, "weight")} - layers
    quantization.llm_int8_skip_modules = [f"{re.escape(name)}$" for name in sorted(others)]


def empty_model(
    config: Any, trusted: bool, place: AbstractContextManager[Any] | None = None, source: BaseModel | None = None
) -> PreTrainedModel:
    """Build the model from its config in fp32, without loading weights. `trusted` allows the model's own code.

    The model is on the meta device, unless `place` is a context that puts it elsewhere. Given `source`, the model has
    the class that `load_model` would choose for that source.
    """
    import torch

    with place or torch.device("meta"), unsharded():
        return auto_class(config, source).from_config(config, dtype=torch.float32, trust_remote_code=trusted)


def model_config(model: BaseModel, trusted: bool) -> Any:
    """Return the model's transformers config. `trusted` allows the model's own code."""
    from transformers import AutoConfig

    with reading_model(model.name, model.revision, has_own_code=trusted):
        return AutoConfig.from_pretrained(model.name, revision=model.revision, trust_remote_code=trusted)


def auto_class(config: Any, source: BaseModel | None) -> Any:
    """Return the auto class of transformers that loads the model as it is published.

    A multimodal model is loaded as a causal language model only if the adapter or checkpoint that `source` continues
    names its weights as that class does.
    """
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForCausalLM
    if source and _was_trained_as_causal_lm(source) and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def _was_trained_as_causal_lm(source: BaseModel) -> bool:
    """Return whether the run or adapter that `source` continues loaded a multimodal model as a causal language model.

    The first release always did. An adapter shows it by having no `language_model` in the names of its weights.
    """
    from safetensors import SafetensorError, safe_open

    if source.keeps_towers:
        return True
    if not source.adapter:
        return False
    with suppress(OSError, SafetensorError), safe_open(source.adapter / ADAPTER_WEIGHTS, "pt") as stored:
        return not any(".language_model." in name for name in stored.keys())  # noqa: SIM118
    return False  # the adapter is damaged, and the code that loads it will say so


def checked_model_config(name: str, revision: str | None, stored: dict[str, Any], trust_remote_code: bool) -> Any:
    """Return the model's transformers config, and refuse a model that cannot be loaded or cannot be trained.

    `stored` is the content of the model's config.json.
    """
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    model_type = stored.get("model_type")
    has_own_code = "AutoModelForCausalLM" in stored.get("auto_map", {})
    if model_type not in CONFIG_MAPPING:
        if not has_own_code:
            raise UserError(f"transformers does not know {name}'s model type, {model_type}. A newer version may.")
        if not trust_remote_code:
            raise UserError(
                f"{name} needs code of its own to run. Read it, then allow it with model.trust_remote_code=true."
            )
    try:
        config = model_config(BaseModel(name, revision, digest=""), trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"the config of {name} cannot be loaded: {first_line(error)}") from error

    is_causal = (
        model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        or (has_own_code and trust_remote_code)
    )
    # BERT and its kin are listed as causal too, for use as a decoder, but their weights attend in both directions.
    is_encoder = model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not stored.get("is_decoder")
    if not is_causal or is_encoder or config.is_encoder_decoder:
        raise UserError(
            f"{name} is a {model_type} model, not a causal language model. "
            "Name one that predicts the next token, such as a Llama, Qwen or GPT."
        )
    check_stored_form(name, stored_quantization(config))
    return config
