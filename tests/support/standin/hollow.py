"""A model of any size whose files of weights are holes, which take no disk."""

import json
import struct
from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM

_SHARD = 4 * 2**30


def write_hollow_model(folder, config, tokenizer):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    shards, size = defaultdict(dict), 0
    for name, weight in model.named_parameters():  # Linux would not map one file that is larger than its memory
        shards[f"model-{(size := size + weight.nbytes) // _SHARD}.safetensors"][name] = weight
    for file, weights in shards.items():
        _write_hole(folder / file, weights)
    index = {"metadata": {}, "weight_map": {name: file for file, weights in shards.items() for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _write_hole(path, weights):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in weights.items():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + weight.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)
