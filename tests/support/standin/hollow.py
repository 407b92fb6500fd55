"""A model of any size whose file of weights is one hole, which takes no disk."""

import json
import struct

import torch
from transformers import AutoModelForCausalLM


def write_hollow_model(folder, config, tokenizer):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in model.named_parameters():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + weight.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)
    return folder
