"""The metadata and tensors that llama.cpp expects of each model family.

Tests compare each family in the real llama.cpp with the same model in transformers.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH

from recipes.core.errors import UserError
from recipes.models.towers import decoder_of

NamedTensors = Iterator[tuple[str, torch.Tensor]]
FAMILIES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "phi3": MODEL_ARCH.PHI3,
    "gpt2": MODEL_ARCH.GPT2,
}
_EXPERTS = re.compile(r".*\.(?P<layer>\d+)\.mlp\.experts\.(?P<projections>gate_up|down)_proj")
_GEMMAS = (MODEL_ARCH.GEMMA2, MODEL_ARCH.GEMMA3)
# The config's key for the activation, and how the name begins of the activation that llama.cpp computes.
_USUAL_ACTIVATION = ("hidden_act", "silu")
_ACTIVATIONS = {
    MODEL_ARCH.GPT2: ("activation_function", "gelu"),
    MODEL_ARCH.GEMMA2: ("hidden_activation", "gelu"),
    MODEL_ARCH.GEMMA3: ("hidden_activation", "gelu"),
}
_COMMON_ROPE_TYPES = ("default", "linear", "yarn")
_EXTRA_ROPE_TYPES = {MODEL_ARCH.LLAMA: ("llama3",), MODEL_ARCH.PHI3: ("longrope",)}
_GEMMA_27B_LAYERS = {MODEL_ARCH.GEMMA2: 46, MODEL_ARCH.GEMMA3: 62}
_GEMMA_GLOBAL_LAYER_PERIOD = {MODEL_ARCH.GEMMA2: 2, MODEL_ARCH.GEMMA3: 6}
USE_THE_CONVERTER = (
    "llama.cpp's convert_hf_to_gguf.py is used for others: name a checkout of llama.cpp with llama_cpp=DIR."
)


def language_model_names(model: Any) -> dict[str, str]:
    """Return, for each weight of the model that text reaches, the name that it has in a model for text alone."""
    if model.config.get_text_config() is model.config:
        return {name: name for name in model.state_dict()}

    paths = {module: path for path, module in model.named_modules()}
    names = {}
    for module, prefix in ((decoder_of(model), "model"), (model.get_output_embeddings(), "lm_head")):
        for name in module.state_dict():
            names[f"{paths[module]}.{name}"] = f"{prefix}.{name}"
    return names


class Family:
    """Translates one model's config and weights from transformers' conventions to llama.cpp's."""

    def __init__(self, config: Any) -> None:
        """Raise a `UserError` if the family is unknown, or if llama.cpp would compute this model differently.

        Of a model that also takes images or sound, the family is that of its language model.
        """
        model_type = config.model_type
        is_decoder_only = not config.is_encoder_decoder
        config = config.get_text_config()
        if config.model_type not in FAMILIES or not is_decoder_only:
            known = ", ".join(FAMILIES)
            raise UserError(f"format=gguf writes {known}, and this model is {model_type}. {USE_THE_CONVERTER}")
        self._config = config
        self._architecture = FAMILIES[config.model_type]
        self.name: str = gguf.MODEL_ARCH_NAMES[self._architecture]
        self._tensor_names = gguf.get_tensor_name_map(self._architecture, config.num_hidden_layers)
        self._head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

        rope = getattr(config, "rope_parameters", None) or {}
        self._rope = rope.get("full_attention", rope)
        self._sliding_rope = rope.get("sliding_attention")
        self._rotary_dim = int(self._head_dim * self._rope.get("partial_rotary_factor", 1))

        unsupported = self._unsupported_feature()
        if unsupported:
            raise UserError(f"format=gguf cannot describe this model's {unsupported}. {USE_THE_CONVERTER}")

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        """Add the model's sizes and other hyperparameters to the GGUF file's metadata."""
        config = self._config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_vocab_size(config.vocab_size)
        if self._architecture == MODEL_ARCH.GPT2:
            writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
            writer.add_layer_norm_eps(config.layer_norm_epsilon)
            return

        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_dim)
        writer.add_value_length(self._head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._add_rope_metadata(writer)

        optional_settings = {
            "num_local_experts": writer.add_expert_count,
            "num_experts_per_tok": writer.add_expert_used_count,
            "moe_intermediate_size": writer.add_expert_feed_forward_length,
            "attn_logit_softcapping": writer.add_attn_logit_softcapping,
            "final_logit_softcapping": writer.add_final_logit_softcapping,
        }
        for name, add in optional_settings.items():
            value = getattr(config, name, None)
            if value:
                add(value)
        if self._architecture in (*_GEMMAS, MODEL_ARCH.PHI3):
            writer.add_sliding_window(config.sliding_window or 0)

    def rope_tensors(self, model: torch.nn.Module) -> NamedTensors:
        """Yield the factors that llama.cpp divides each RoPE frequency by, for Llama 3's scaling and for LongRoPE."""
        rope_type = self._rope.get("rope_type")
        if rope_type == "llama3":
            unscaled = self._rope["rope_theta"] ** -(torch.arange(0, self._rotary_dim, 2) / self._rotary_dim)
            yield "rope_freqs.weight", unscaled / decoder_of(model).rotary_emb.inv_freq
        elif rope_type == "longrope":
            yield "rope_factors_long.weight", torch.tensor(self._rope["long_factor"], dtype=torch.float32)
            yield "rope_factors_short.weight", torch.tensor(self._rope["short_factor"], dtype=torch.float32)

    def convert_weight(self, name: str, weight: torch.Tensor) -> NamedTensors:
        """Yield the tensors that one of transformers' weights becomes, with llama.cpp's names and layout."""
        experts = _EXPERTS.fullmatch(name)
        if experts:  # transformers fuses the experts' gate and up projections, and llama.cpp keeps them apart
            projections = experts["projections"].split("_")
            for projection, stack in zip(projections, weight.chunk(len(projections), dim=1), strict=True):
                yield f"blk.{experts['layer']}.ffn_{projection}_exps.weight", stack
            return

        gguf_name = self._tensor_names.get_name(name, try_suffixes=(".weight", ".bias"))
        if gguf_name is None:
            raise UserError(f"format=gguf has no place for this model's {name}. {USE_THE_CONVERTER}")
        if self._architecture == MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", name):
            # llama.cpp's RoPE pairs neighbouring dimensions, and transformers' pairs the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, self._head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif self._architecture in _GEMMAS and name.endswith("norm.weight"):
            weight = weight.float() + 1  # Gemma's norms multiply by 1 + weight
        elif self._architecture == MODEL_ARCH.GPT2 and ".c_" in name:
            weight = weight.t()  # GPT-2's Conv1D layers store their weights transposed
        yield gguf_name, weight

    def _add_rope_metadata(self, writer: gguf.GGUFWriter) -> None:
        """Add the settings of the rotary position embeddings, and of their scaling, to the GGUF file's metadata."""
        rope = self._rope
        rope_type = rope["rope_type"]
        original_length = rope.get("original_max_position_embeddings") or self._config.max_position_embeddings
        writer.add_rope_dimension_count(self._rotary_dim)
        writer.add_rope_freq_base(rope["rope_theta"])
        if self._sliding_rope:
            writer.add_rope_freq_base_swa(self._sliding_rope["rope_theta"])

        if rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope_type))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope_type in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(original_length)
        if rope_type == "longrope":
            factor = max(1.0, rope.get("factor") or self._config.max_position_embeddings / original_length)
            default_attention_factor = math.sqrt(1 + math.log(factor) / math.log(original_length))
            writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or default_attention_factor)

    def _unsupported_feature(self) -> str | None:
        """Return a name for the first setting of this model that llama.cpp would compute differently, or None."""
        config = self._config
        rope_type = self._rope.get("rope_type", "default")
        if rope_type not in (*_COMMON_ROPE_TYPES, *_EXTRA_ROPE_TYPES.get(self._architecture, ())):
            return f"{rope_type} scaling of positions"
        if rope_type == "yarn" and self._rope.keys() & {"attention_factor", "mscale", "beta_fast"}:
            return "tuned YaRN"

        activation_key, expected_activation = _ACTIVATIONS.get(self._architecture, _USUAL_ACTIVATION)
        if not getattr(config, activation_key).startswith(expected_activation):
            return "activation"
        if not getattr(config, "norm_topk_prob", True) or getattr(config, "mlp_only_layers", None):
            return "routing"
        if self._architecture in _GEMMAS:
            return self._unsupported_gemma_feature()
        return None

    def _unsupported_gemma_feature(self) -> str | None:
        """Return a name for the first setting of a Gemma that differs from what llama.cpp has built in, or None."""
        config = self._config
        if config.use_bidirectional_attention:  # as in PaliGemma
            return "attention in both directions"
        period = _GEMMA_GLOBAL_LAYER_PERIOD[self._architecture]
        for number, layer_type in enumerate(config.layer_types, 1):
            is_global = layer_type == "full_attention"
            should_be_global = number % period == 0
            if is_global != should_be_global:
                return "order of local and global layers"

        expected_scalar = self._head_dim
        if config.num_hidden_layers == _GEMMA_27B_LAYERS[self._architecture]:
            expected_scalar = config.hidden_size // config.num_attention_heads
        if config.query_pre_attn_scalar != expected_scalar:
            return "scale of attention"
        return None
