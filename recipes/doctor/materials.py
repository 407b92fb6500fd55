"""Makes the files that the trials train on, with no network: tiny random models, rows with images and a reward."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

# The names of the files and folders, within the trials' scratch folder.
MODEL = "model"
TEACHER = "teacher"
LLAMA = "llama"
VISION_MODEL = "vision-model"
IMAGE_ROWS = "images.jsonl"
PROMPTS = "prompts.jsonl"
REWARD = "reward.py"

_TEXT_MODEL_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 3,
    "max_position_embeddings": 1024,
    "vocab_size": 272,
}
_SPECIAL_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_IMAGE_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
_COLOURS = ("red", "green", "blue", "yellow", "white", "black")
_REWARD_SOURCE = '''
def low_tokens(completion_ids, **_):
    """Any reward serves that tells a random model's replies apart."""
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
'''


def write_materials(folder: Path, image_row_count: int) -> None:
    """Write the models, the rows and the reward function of the trials into a folder."""
    _write_text_model(folder / MODEL, seed=0)
    _write_text_model(folder / TEACHER, seed=1)
    _write_llama(folder / LLAMA)
    _write_vision_model(folder / VISION_MODEL)
    _write_image_rows(folder, image_row_count)

    prompts = [{"prompt": " and ".join(_COLOURS[:count])} for count in range(1, len(_COLOURS) + 1)]
    _write_json_lines(folder / PROMPTS, prompts)
    (folder / REWARD).write_text(_REWARD_SOURCE, encoding="utf-8")


def _write_text_model(folder: Path, seed: int) -> None:
    """Save a tokenizer and a tiny random model, with grouped-query attention and a sliding window in some layers."""
    import torch
    from transformers import MinistralConfig, MinistralForCausalLM

    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = MinistralConfig(
        sliding_window=48, layer_types=layers, initializer_range=0.05, **_TEXT_MODEL_SHAPE, **_SPECIAL_TOKEN_IDS
    )

    torch.manual_seed(seed)
    # The weights are rounded to bf16, so that NF4 quantizes the same values in every precision.
    MinistralForCausalLM(config).bfloat16().float().save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)


def _write_llama(folder: Path) -> None:
    """Save a tokenizer and a tiny random Llama, for vLLM, which does not know the other text model's family."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(initializer_range=0.05, **_TEXT_MODEL_SHAPE, **_SPECIAL_TOKEN_IDS)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)


def _write_vision_model(folder: Path) -> None:
    """Save a tiny random model that is built like SmolVLM, with its processor. Each tile of an image takes 4 tokens."""
    import torch
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration, Idefics3ImageProcessorPil

    tokenizer = _byte_tokenizer(_IMAGE_TOKENS)
    text_config = {"model_type": "llama", "initializer_range": 0.05, **_TEXT_MODEL_SHAPE, **_SPECIAL_TOKEN_IDS}
    vision_config = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 4,
    }
    image_token_id = tokenizer.convert_tokens_to_ids(_IMAGE_TOKENS[0])
    config = Idefics3Config(
        text_config=text_config, vision_config=vision_config, image_token_id=image_token_id, pad_token_id=1
    )

    torch.manual_seed(0)
    Idefics3ForConditionalGeneration(config).bfloat16().float().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 16}).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}), encoding="utf-8")


def _write_image_rows(folder: Path, count: int) -> None:
    """Write `count` images of one colour each, and a file of rows that ask for the colour of each image."""
    from PIL import Image

    rows = []
    for number in range(count):
        colour = _COLOURS[number % len(_COLOURS)]
        name = f"image-{number}.png"
        Image.new("RGB", (16, 16), colour).save(folder / name)
        rows.append({"images": [name], "prompt": f"Which colour has image {number}?", "completion": f"It is {colour}."})
    _write_json_lines(folder / IMAGE_ROWS, rows)


def _write_json_lines(file: Path, rows: list[Any]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _byte_tokenizer(control_tokens: tuple[str, ...] = ()) -> Any:
    """Return a tokenizer with a token for each byte, for the start and end of a text, and for each control token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(control_tokens))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
