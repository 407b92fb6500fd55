"""A tiny model of any family, in the class in which that is published."""

import re

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from tests.support.tiny import make_tokenizer

_DEPTH, _MOST_PARAMETERS = 2, 20_000_000
# A field of a config that has such a name, and is larger, gets this value.
_SIZES = {
    r"vocab_size.*": 384,
    r".*(num_(hidden_|decoder_|encoder_)?layers|n_layers?|depth|(en|de)coder_layers)": _DEPTH,
    r".*(key_value|kv)_heads|linear_num_key_heads": 2,
    r"mamba_(n|num)_heads": 8,  # of 16 channels each, which is twice the hidden size
    r"(?!mamba_d_).*heads?": 4,
    r".*head_(dim|size)|mamba_d_head|.*d_state|.*state_size|.*chunk_size|.*_per_layer_input|d_kv": 16,
    r".*(intermediate|ffn|inner|d_ff|dff|mlp_dim).*": 96,
    r".*(hidden_size|hidden_dim|embed_dim|emb_dim|embedding_size|_output_dim|_input_dim|proj_dim)|d_model|n_embd": 64,
    r".*lora_rank": 16,
    r"rotary_dim": 8,
    r".*experts_per_tok|.*top_?k|(mamba_)?n_groups": 2,
    r"n_group|topk_group|first_k_dense_replace|n_shared_experts": 1,
    r".*experts": 4,
    r"sliding_window|window_size": 16,
    r"max_position_embeddings|n_positions": 256,
}
_OWN = {
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "llama4_text": {"moe_layers": [1]},
}


def published_class(config):
    has_towers = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_towers else AutoModelForCausalLM


def make_published(folder, family, **of_text):
    """`of_text` changes the fields of its language model that it has."""
    whole = AutoConfig.for_model(family, **{"vision_config": {}} if family == "gemma4" else {})
    text = (fields := _shrunk(whole.to_dict())).get("text_config") or fields
    text |= {name: value for name, value in of_text.items() if name in text}
    config = type(whole).from_dict(fields)
    with torch.device("meta"):
        if (size := published_class(config).from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    published_class(config).from_config(config, dtype=torch.float32).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def _shrunk(fields):
    depth = fields.get("num_hidden_layers") or fields.get("num_layers")
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("_config") and name != "per_layer_config":
            value = _shrunk(value)
        elif name == "per_layer_config" and value:
            value = {"1": _shrunk(next(iter(value.values())))}
        elif (
            name == "rope_parameters"
            and value
            and "_vl" in fields.get("model_type", "")
            and "text" in fields["model_type"]
        ):
            value = value | {"mrope_section": [4, 2, 2]}
        elif name == "is_decoder":  # BERT and its kin are causal only so
            value = True
        elif value is None and name in ("head_dim", "num_key_value_heads", "num_experts_per_tok"):
            value = 16 if name == "head_dim" else 2
        elif isinstance(value, list) and len(value) == depth:  # one for each layer, of which we keep both kinds
            value = [value[0], next((other for other in value if other != value[0]), value[0])]
        elif re.search("dropout|pdrop|layerdrop", name) and isinstance(value, float):
            value = 0.0
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            value = int(name == "eos_token_id")
        elif type(value) is int:
            value = min(value, next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), value))
        small[name] = value
    if fields.get("num_key_value_heads", 0) == fields.get("num_attention_heads") and "kv_lora_rank" in fields:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small | _OWN.get(fields.get("model_type"), {})
