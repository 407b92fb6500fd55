"""The runs that Tunewright is timed against, by plain TRL or by Unsloth, which needs an environment of its own.

python benchmarks/peer.py sft|dpo|grpo MODEL ROWS --batch-size N [--unsloth] [--nf4] [--packing] [--checkpointing]
"""

import argparse
import inspect
import tempfile

import torch
from torch.nn.attention import varlen

MAX_LENGTH = 2048
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0}


def lend_grouped_heads(kernel):
    """Before torch 2.12 the kernel lacks `enable_gqa`, and Unsloth would then take an attention of half the speed."""

    def grouped(query, key, value, *edges, enable_gqa=False, **options):
        times = query.size(1) // key.size(1)
        return kernel(query, key.repeat_interleave(times, 1), value.repeat_interleave(times, 1), *edges, **options)

    signature = inspect.signature(kernel)
    flag = inspect.Parameter("enable_gqa", inspect.Parameter.KEYWORD_ONLY, default=False)
    grouped.__signature__ = signature.replace(parameters=[*signature.parameters.values(), flag])
    return grouped


def load_by_unsloth(options):
    if "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters:
        varlen.varlen_attn = lend_grouped_heads(varlen.varlen_attn)
    from unsloth import FastLanguageModel  # it patches the other libraries, so it comes before them

    # isort: split
    from clock import cap_memory

    cap_memory()
    saving = {"use_gradient_checkpointing": "unsloth" if options.checkpointing else False}
    model, tokenizer = FastLanguageModel.from_pretrained(
        options.model, max_seq_length=MAX_LENGTH, load_in_4bit=options.nf4, dtype=torch.bfloat16, **saving
    )
    return FastLanguageModel.get_peft_model(model, **LORA, **saving), tokenizer


def load_by_transformers(options):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    loading = {"dtype": torch.bfloat16, "device_map": {"": 0 if torch.cuda.is_available() else "cpu"}}
    if options.nf4:
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = AutoModelForCausalLM.from_pretrained(options.model, **loading)
    adapter = LoraConfig(**LORA, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, adapter), AutoTokenizer.from_pretrained(options.model)


def train(options, model, tokenizer, output):
    import datasets
    import trl
    from clock import Clock
    from reward import even_tokens

    settings = {
        "per_device_train_batch_size": options.batch_size,
        "gradient_accumulation_steps": 1,
        "gradient_checkpointing": options.checkpointing,
        "num_train_epochs": options.epochs,
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 10**6,
    }
    given = {"train_dataset": datasets.Dataset.from_json(options.rows), "processing_class": tokenizer}
    given["callbacks"] = [Clock()]
    if options.recipe == "sft":
        args = trl.SFTConfig(output, **settings, max_length=MAX_LENGTH, packing=options.packing)
        trl.SFTTrainer(model, args=args, **given).train()
    elif options.recipe == "dpo":
        trl.DPOTrainer(model, args=trl.DPOConfig(output, **settings, max_length=MAX_LENGTH), **given).train()
    else:
        args = trl.GRPOConfig(output, **settings, max_completion_length=options.new_tokens)
        trl.GRPOTrainer(model, even_tokens, args=args, **given).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=["sft", "dpo", "grpo"])
    parser.add_argument("model")
    parser.add_argument("rows")
    parser.add_argument("--batch-size", type=int, required=True, help="in rows, packed rows, pairs or replies")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--new-tokens", type=int, help="of each of GRPO's replies")
    for flag in ("--unsloth", "--nf4", "--packing", "--checkpointing"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    model, tokenizer = load_by_unsloth(options) if options.unsloth else load_by_transformers(options)
    with tempfile.TemporaryDirectory() as output:
        train(options, model, tokenizer, output)


if __name__ == "__main__":
    main()
