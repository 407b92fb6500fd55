"""Models with random weights in the shapes that the GPU benchmarks time.

python benchmarks/shapes.py NAME FOLDER TOKENIZER [--tiny]
"""

import sys
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "llama-8b": {  # Llama-3.1-8B
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "llama-1b": {
        "model_type": "llama",
        "num_hidden_layers": 12,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 49152,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
}
# What a rehearsal on a CPU takes instead. The vocabulary is the tokenizer's.
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 49152}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def config_of(name: str, **changes: object):
    from transformers import AutoConfig

    common = {"max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(**common | SHAPES[name] | changes)


def write_model(name: str, folder: Path, tokenizer: str, *, is_tiny: bool) -> None:
    """The folder appears whole or not at all. A GPU draws the weights, if there is one, which is much faster."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    partial = folder.with_name(f"{folder.name}.partial")
    AutoTokenizer.from_pretrained(tokenizer, pad_token="<|endoftext|>").save_pretrained(partial)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config_of(name, **TINY if is_tiny else {}), dtype=torch.bfloat16)
    model.save_pretrained(partial, max_shard_size="4GB")
    partial.rename(folder)


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]), sys.argv[3], is_tiny="--tiny" in sys.argv)
