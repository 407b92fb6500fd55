"""The run that `speed.py` times on a GPU, by Unsloth. It needs an environment of its own, for its older TRL.

python benchmarks/unsloth_peer.py sft|dpo MODEL ROWS BATCH_SIZE checkpointing|none
"""

import inspect
import sys
import tempfile

from torch.nn.attention import varlen


def lend_grouped_heads(kernel):
    """Before torch 2.12 the kernel lacks `enable_gqa`, and Unsloth would then take an attention of half the speed."""

    def grouped(query, key, value, *edges, enable_gqa=False, **options):
        times = query.size(1) // key.size(1)
        return kernel(query, key.repeat_interleave(times, 1), value.repeat_interleave(times, 1), *edges, **options)

    signature = inspect.signature(kernel)
    flag = inspect.Parameter("enable_gqa", inspect.Parameter.KEYWORD_ONLY, default=False)
    grouped.__signature__ = signature.replace(parameters=[*signature.parameters.values(), flag])
    return grouped


def main(recipe: str, folder: str, rows: str, batch_size: str, memory: str) -> None:
    if "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters:
        varlen.varlen_attn = lend_grouped_heads(varlen.varlen_attn)
    from unsloth import FastLanguageModel  # it patches the other libraries, so it comes first

    # isort: split
    import datasets
    import trl
    from clock import Clock, cap_memory

    cap_memory()
    saving = {"use_gradient_checkpointing": memory == "checkpointing" and "unsloth"}
    model, tokenizer = FastLanguageModel.from_pretrained(folder, max_seq_length=2048, load_in_4bit=True, **saving)
    model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, lora_dropout=0, **saving)
    trainer, config = (trl.SFTTrainer, trl.SFTConfig) if recipe == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    with tempfile.TemporaryDirectory() as output:
        arguments = config(
            output,
            per_device_train_batch_size=int(batch_size),
            gradient_accumulation_steps=1,
            gradient_checkpointing=memory == "checkpointing",
            num_train_epochs=2,
            max_length=2048,
            bf16=True,
            save_strategy="no",
            report_to="none",
            logging_steps=10**6,
            **({"packing": True} if recipe == "sft" else {}),
        )
        dataset = datasets.Dataset.from_json(rows)
        trainer(model, args=arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
