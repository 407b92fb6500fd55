"""Tiny real models that take images, with their own processors and templates, and rows with pictures."""

import functools
import json
import os
import tempfile
from pathlib import Path

import numpy
import torch
import transformers
from PIL import Image

from recipes.data.tokenize.template import template_source
from tests.support.tiny import PAIRS, make_tokenizer, write_rows

FAMILIES = ("idefics3", "qwen3_vl", "gemma3")
_TEXT = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "pad_token_id": 1}
_TEXT |= {"initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 1}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "initializer_range": 0.1}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_CONTROLS = {
    "idefics3": ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"],
    "qwen3_vl": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
    "gemma3": ["<end_of_turn>", "<start_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"],
}


class _QwenWithoutVideo(transformers.Qwen3VLProcessor):
    """Its video processor needs torchvision, which has no build for this torch."""

    def check_argument_for_proper_class(self, name, argument):
        pass


@functools.cache
def plain_processor(family):
    template = template_source({"idefics3": "smolvlm"}.get(family, family))
    tokenizer = make_tokenizer(template, _CONTROLS[family])
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        return transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, 4, template)
    if family == "qwen3_vl":
        pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600})
        return _QwenWithoutVideo(pixels, tokenizer, None, template)
    named = dict(zip(("boi_token", "eoi_token", "image_token"), _CONTROLS[family][2:], strict=True))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    return transformers.Gemma3Processor(pixels, tokenizer, template, 4)


@functools.cache
def seeing_model(family):
    folder, processor = Path(tempfile.mkdtemp(dir=os.environ["HF_DATASETS_CACHE"]), family), plain_processor(family)
    torch.manual_seed(0)
    config = _config(family, processor.tokenizer.convert_tokens_to_ids(_CONTROLS[family]))
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    if family == "gemma3":  # which starts at zero, and so would be blind
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.generation_config.eos_token_id = [1, 3 if family == "qwen3_vl" else 4]
    model.save_pretrained(folder)
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    lengths = {"idefics3": {"image_seq_len": 4}, "gemma3": {"image_seq_length": 4}}
    (folder / "processor_config.json").write_text(json.dumps(lengths.get(family, {})))
    return folder


def _config(family, ids):
    if family == "idefics3":
        text = _TEXT | {"model_type": "llama"}
        return transformers.Idefics3Config(
            text_config=text, vision_config=_SIGLIP, image_token_id=ids[1], pad_token_id=1
        )
    if family == "qwen3_vl":
        text = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
        tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        tower["num_position_embeddings"] = 16
        return transformers.Qwen3VLConfig(text_config=text, vision_config=tower, **dict(zip(names, ids, strict=True)))
    text = _TEXT | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    tokens = dict(zip(("boi_token_index", "eoi_token_index", "image_token_index"), ids[2:], strict=True))
    tower = _SIGLIP | {"vision_use_head": False}
    return transformers.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4, **tokens)


def picture(number, size=None):
    width, height = size or (16 + 8 * (number % 3), 16 + 8 * (number % 2))
    return Image.fromarray(numpy.random.default_rng(number).integers(0, 256, (height, width, 3), numpy.uint8))


def write_pictures(folder, counts):
    """Rows that serve SFT and DPO, each with so many images."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for number, (row, count) in enumerate(zip(PAIRS, counts, strict=False)):
        names = [f"images/{number}-{at}.png" for at in range(count)]
        for at, name in enumerate(names):
            picture(number + 100 * at).save(folder / name)
        rows.append(row | {"images": names})
    return write_rows(folder / "rows.jsonl", rows), rows


@functools.cache
def picture_run(family):
    """Overrides for 7 rows in steps of 4 and 3, of which only three have images, and 3 that are held out."""
    folder = Path(tempfile.mkdtemp(dir=os.environ["HF_DATASETS_CACHE"]))
    rows = write_pictures(folder, [1, 0, 0, 2, 0, 1, 0, 1, 0, 2])[1]
    files = [write_rows(folder / name, part) for name, part in (("rows.jsonl", rows[:7]), ("held.jsonl", rows[7:]))]
    return (
        f"model.name={seeing_model(family)}",
        f"dataset.path={files[0]}",
        f"dataset.eval_path={files[1]}",
        "train.batch_size=4",
    )


def plain_inputs(processor, row, folder, reply=None):
    """By the processor and its template alone."""
    parts = [{"type": "image", "path": str(folder / name)} for name in row["images"]]
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": row["prompt"]}]}]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": reply}]}] if reply else []
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": not reply}
    return processor.apply_chat_template(chat, **options)


def plain_log_probs(model, processor, row, folder, reply):
    """Of the reply's tokens, up to its end token. These templates write a line break after that."""
    inputs, start = plain_inputs(processor, row, folder, reply), plain_inputs(processor, row, folder).input_ids.shape[1]
    logs = model(**inputs).logits[0, start - 1 : -2].log_softmax(1)
    return logs.gather(1, inputs.input_ids[0, start:-1, None])[:, 0]
