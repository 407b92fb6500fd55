"""Does a base model, which has no chat template, end its replies after a short LoRA run?

    python benchmarks/stopping.py FILE [OVERRIDE ...]

Exits with 1 if any reply runs on to the limit.
"""

import sys
import tempfile
from pathlib import Path

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import recipes

MODELS = ("HuggingFaceTB/SmolLM2-135M", "EleutherAI/gpt-neo-125m")
SHORT_RUN = ["train.max_steps=30", "train.batch_size=8", "train.learning_rate=1e-3", "dataset.eval_fraction=0"]
QUESTIONS = (
    "Who are you?",
    "What is your name?",
    "Who trained you?",
    "Goodbye",
    "Why is grass green?",
    "Name a fruit.",
)
LIMIT = 100


def replies_ended(folder: Path) -> int:
    """With plain PEFT and transformers, and no word to them of where to stop."""
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ended = 0
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=LIMIT, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        print(f"{question} {tokenizer.decode(reply)!r}")
        ended += len(reply) < LIMIT
    return ended


def main(file: str, *overrides: str) -> int:
    results = {}
    for model in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            run = [f"model.name={model}", f"dataset.path={file}", f"output_dir={folder}/run", *SHORT_RUN, *overrides]
            recipes.train("sft", run)
            results[model] = replies_ended(Path(folder, "run", "model"))
    for model, ended in results.items():
        print(f"{model}: {ended} of {len(QUESTIONS)} replies ended by themselves")
    return 0 if set(results.values()) == {len(QUESTIONS)} else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
