"""The least that TRL needs for a LoRA step on a file of prompts and completions. `startup.py` times it."""

import sys
import tempfile

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Announce(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}/", flush=True)


def as_chat(row):
    return {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "completion": [{"role": "assistant", "content": row["completion"]}],
    }


if __name__ == "__main__":
    name, file = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        SFTTrainer(
            model=AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
            processing_class=AutoTokenizer.from_pretrained(name),
            train_dataset=load_dataset("json", data_files=file, split="train").map(as_chat),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            args=SFTConfig(
                folder,
                per_device_train_batch_size=4,
                max_steps=1,
                bf16=False,
                save_strategy="no",
                pad_to_multiple_of=None,  # so that its step does about as much work as ours
            ),
            callbacks=[Announce()],
        ).train()
