"""What the trials train: tiny random models, rows with images and a reward. All are made here, with no network."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

# The names of the files and folders, within the trials' scratch folder.
MODEL, TEACHER, VISION_MODEL = "model", "teacher", "vision-model"
IMAGE_ROWS, PROMPTS, REWARD = "images.jsonl", "prompts.jsonl", "reward.py"

_SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
_SHAPE |= {"head_dim": 32, "num_hidden_layers": 3, "max_position_embeddings": 1024, "vocab_size": 272}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_IMAGE_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
_COLOURS = ("red", "green", "blue", "yellow", "white", "black")
_REWARD_SOURCE = '''
def low_tokens(completion_ids, **_):
    """Any reward serves that tells a random model's replies apart."""
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
'''


def write_materials(folder: Path, rows: int) -> None:
    _write_text_model(folder / MODEL, seed=0)
    _write_text_model(folder / TEACHER, seed=1)
    _write_vision_model(folder / VISION_MODEL)
    _write_image_rows(folder, rows)
    prompts = [{"prompt": " and ".join(_COLOURS[:count])} for count in range(1, len(_COLOURS) + 1)]
    _write_rows(folder / PROMPTS, prompts)
    (folder / REWARD).write_text(_REWARD_SOURCE, encoding="utf-8")


def _write_text_model(folder: Path, seed: int) -> None:
    """With grouped heads, and a sliding window in some layers."""
    import torch
    from transformers import MinistralConfig, MinistralForCausalLM

    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = MinistralConfig(sliding_window=48, layer_types=layers, initializer_range=0.05, **_SHAPE, **_TOKENS)
    torch.manual_seed(seed)
    # Rounded, so that NF4 rounds the same weights in every precision.
    MinistralForCausalLM(config).bfloat16().float().save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)


def _write_vision_model(folder: Path) -> None:
    """As SmolVLM is built. An image takes four tokens for each of its tiles."""
    import torch
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration, Idefics3ImageProcessorPil

    tokenizer = _byte_tokenizer(_IMAGE_TOKENS)
    text = {"model_type": "llama", "initializer_range": 0.05, **_SHAPE, **_TOKENS}
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    image_token_id = tokenizer.convert_tokens_to_ids(_IMAGE_TOKENS[0])
    config = Idefics3Config(text_config=text, vision_config=tower, image_token_id=image_token_id, pad_token_id=1)
    torch.manual_seed(0)
    Idefics3ForConditionalGeneration(config).bfloat16().float().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 16}).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}), encoding="utf-8")


def _write_image_rows(folder: Path, count: int) -> None:
    from PIL import Image

    rows = []
    for number in range(count):
        colour, name = _COLOURS[number % len(_COLOURS)], f"image-{number}.png"
        Image.new("RGB", (16, 16), colour).save(folder / name)
        rows.append({"images": [name], "prompt": f"Which colour has image {number}?", "completion": f"It is {colour}."})
    _write_rows(folder / IMAGE_ROWS, rows)


def _write_rows(file: Path, rows: list[Any]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _byte_tokenizer(controls: tuple[str, ...] = ()) -> Any:
    """It has a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(controls))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
