"""How llama.cpp expects each family's shape and weights. Tests hold each to transformers in the real llama.cpp."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH

from recipes.core.errors import UserError

Named = Iterator[tuple[str, torch.Tensor]]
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
_EXPERTS = re.compile(r".*\.(\d+)\.mlp\.experts\.(gate_up|down)_proj")
_GEMMAS = (MODEL_ARCH.GEMMA2, MODEL_ARCH.GEMMA3)
_ACTIVATIONS = {
    MODEL_ARCH.GPT2: ("activation_function", "gelu"),
    **dict.fromkeys(_GEMMAS, ("hidden_activation", "gelu")),
}
_GEMMA_27B_LAYERS = {MODEL_ARCH.GEMMA2: 46, MODEL_ARCH.GEMMA3: 62}
ELSEWHERE = "llama.cpp's convert_hf_to_gguf.py is used for others: name a checkout of llama.cpp with llama_cpp=DIR."


class Family:
    def __init__(self, config: Any) -> None:
        if config.model_type not in FAMILIES:
            known = ", ".join(FAMILIES)
            raise UserError(f"format=gguf writes {known}, and this model is {config.model_type}. {ELSEWHERE}")
        self._config, self._architecture = config, FAMILIES[config.model_type]
        self.name: str = gguf.MODEL_ARCH_NAMES[self._architecture]
        self._names = gguf.get_tensor_name_map(self._architecture, config.num_hidden_layers)
        self._head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rope = getattr(config, "rope_parameters", None) or {}
        self._rope, self._local_rope = rope.get("full_attention", rope), rope.get("sliding_attention")
        self._rotated = int(self._head * self._rope.get("partial_rotary_factor", 1))
        if unusual := next(self._what_llama_cpp_assumes_otherwise(), None):
            raise UserError(f"format=gguf cannot describe this model's {unusual}. {ELSEWHERE}")

    def describe(self, writer: gguf.GGUFWriter) -> None:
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
        writer.add_key_length(self._head)
        writer.add_value_length(self._head)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._describe_rope(writer)
        of_some = {
            "num_local_experts": writer.add_expert_count,
            "num_experts_per_tok": writer.add_expert_used_count,
            "moe_intermediate_size": writer.add_expert_feed_forward_length,
            "attn_logit_softcapping": writer.add_attn_logit_softcapping,
            "final_logit_softcapping": writer.add_final_logit_softcapping,
        }
        for name, add in of_some.items():
            if value := getattr(config, name, None):
                add(value)
        if self._architecture in (*_GEMMAS, MODEL_ARCH.PHI3):
            writer.add_sliding_window(config.sliding_window or 0)

    def rope_tensors(self, model: torch.nn.Module) -> Named:
        """What each frequency is divided by."""
        if self._rope.get("rope_type") == "llama3":
            plain = self._rope["rope_theta"] ** -(torch.arange(0, self._rotated, 2) / self._rotated)
            yield "rope_freqs.weight", plain / model.base_model.rotary_emb.inv_freq
        if self._rope.get("rope_type") == "longrope":
            for reach in ("long", "short"):
                yield f"rope_factors_{reach}.weight", torch.tensor(self._rope[f"{reach}_factor"], dtype=torch.float32)

    def tensors(self, name: str, weight: torch.Tensor) -> Named:
        """What one of transformers' weights becomes."""
        if experts := _EXPERTS.fullmatch(name):
            kinds = experts[2].split("_")
            for kind, stack in zip(kinds, weight.chunk(len(kinds), dim=1), strict=True):
                yield f"blk.{experts[1]}.ffn_{kind}_exps.weight", stack
            return
        renamed = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        if renamed is None:
            raise UserError(f"format=gguf has no place for this model's {name}. {ELSEWHERE}")
        if self._architecture == MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", name):
            # llama.cpp rotates neighbours together, and transformers the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, self._head // 2)).transpose(1, 2).flatten(0, 2)
        elif self._architecture in _GEMMAS and name.endswith("norm.weight"):
            weight = weight.float() + 1
        elif self._architecture == MODEL_ARCH.GPT2 and ".c_" in name:
            weight = weight.t()
        yield renamed, weight

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        rope, kind = self._rope, self._rope["rope_type"]
        original = rope.get("original_max_position_embeddings") or self._config.max_position_embeddings
        writer.add_rope_dimension_count(self._rotated)
        writer.add_rope_freq_base(rope["rope_theta"])
        if self._local_rope:
            writer.add_rope_freq_base_swa(self._local_rope["rope_theta"])
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
        if kind in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(original)
        if kind == "longrope":
            stretch = max(1.0, rope.get("factor") or self._config.max_position_embeddings / original)
            usual = math.sqrt(1 + math.log(stretch) / math.log(original))
            writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or usual)

    def _what_llama_cpp_assumes_otherwise(self) -> Iterator[str]:
        config, architecture = self._config, self._architecture
        scalings = {MODEL_ARCH.LLAMA: ("llama3",), MODEL_ARCH.PHI3: ("longrope",)}.get(architecture, ())
        if self._rope.get("rope_type", "default") not in ("default", "linear", "yarn", *scalings):
            yield f"{self._rope['rope_type']} scaling of positions"
        if self._rope.get("rope_type") == "yarn" and self._rope.keys() & {"attention_factor", "mscale", "beta_fast"}:
            yield "tuned YaRN"
        key, usual = _ACTIVATIONS.get(architecture, ("hidden_act", "silu"))
        if not getattr(config, key).startswith(usual):
            yield "activation"
        if not getattr(config, "norm_topk_prob", True) or getattr(config, "mlp_only_layers", None):
            yield "routing"
        if architecture in _GEMMAS:
            period = 2 if architecture == MODEL_ARCH.GEMMA2 else 6
            if any((kind == "full_attention") != (at % period == 0) for at, kind in enumerate(config.layer_types, 1)):
                yield "order of local and global layers"
            is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[architecture]
            if config.query_pre_attn_scalar != (
                config.hidden_size // config.num_attention_heads if is_27b else self._head
            ):
                yield "scale of attention"
