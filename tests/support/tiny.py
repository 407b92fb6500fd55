"""Tiny real models, their tokenizer, and rows for them. All are made here, so no test needs the network."""

import json

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "one", "two", "three", "sun", "moon", "star", "salt"]


def words(start, count):
    return " ".join(WORDS[(start + 3 * index) % len(WORDS)] for index in range(count))


# Lengths differ from row to row, so that a wrongly weighted mean shows.
EXAMPLES = [{"prompt": f"{n} {words(n, 1 + n % 4)}", "completion": words(2 * n, 1 + 5 * n % 9)} for n in range(16)]
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f"no {words(n + 1, 1 + 2 * n % 7)}"}
    for n, row in enumerate(EXAMPLES)
]
ROWS = {"sft": EXAMPLES, "dpo": PAIRS}
LABELLED = [row | {"label": n % 3 > 0} for n, row in enumerate(EXAMPLES)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def make_tokenizer(template=CHATML, controls=(), adds_bos=False):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>", *controls],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(WORDS * 2), "system\nuser\nassistant\n\n"], trainer)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(folder, family="llama", template=CHATML, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"vocab_size": 384, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family in ("llama", "mixtral"):
        shape |= {"intermediate_size": 128, "num_key_value_heads": 2, "max_position_embeddings": 256}
    torch.manual_seed(0)
    tokens = {"bos_token_id": 0, "eos_token_id": [1, 3] if template else 1}
    config = AutoConfig.for_model(family, **{"initializer_range": 0.1} | shape | tokens | settings)
    AutoModelForCausalLM.from_config(config, dtype=config.dtype).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder
