"""How much memory does a merge take beyond its imports, for a model of ten shards?

    python benchmarks/merging.py [OVERRIDE of the run ...]

The model is a Llama of 1.0B random bf16 weights. The figure is the growth of the export's peak resident set, mapped
files included, over merging and checking. Exits with 1 at three shards' size or more.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import recipes

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 18, "num_attention_heads": 32}
EXPORT = """
import re, sys
from pathlib import Path

from recipes.models.hub import cache_only

with cache_only():
    import bitsandbytes, recipes.export.exporting, transformers.models.llama.modeling_llama
from recipes.cli.tool import run_tool
from recipes.export.__main__ import _OPTIONS, export

def read(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
before = read("VmRSS")
words = [f"run={sys.argv[1]}", f"to={sys.argv[2]}", f"format={sys.argv[3]}", "precision=bf16"]
assert run_tool(export, "", _OPTIONS, words, overrides=()) == 0
print(read("VmHWM") - before)
"""


def make_base(folder: Path) -> list[int]:
    """Returns the shards' sizes."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = LlamaConfig(vocab_size=len(tokenizer), num_key_value_heads=4, **SHAPE)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="205MB")
    tokenizer.save_pretrained(folder)
    return [file.stat().st_size for file in folder.glob("*.safetensors")]


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        shards, rows = make_base(Path(scratch, "base")), Path(scratch, "rows.jsonl")
        rows.write_text(json.dumps({"prompt": "Hello", "completion": "Hello to you."}))
        settings = [f"model.name={scratch}/base", f"dataset.path={rows}", f"output_dir={scratch}/run"]
        recipes.train("sft", [*settings, *sys.argv[1:]])
        ratios = {}
        for kind in ("safetensors", "gguf"):
            arguments = [sys.executable, "-c", EXPORT, f"{scratch}/run", f"{scratch}/{kind}", kind]
            printed = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout
            ratios[kind] = int(printed.split()[-1]) / max(shards)
    print(f"\n{len(shards)} shards of up to {max(shards) / 2**20:.0f} MiB")
    for kind, ratio in ratios.items():
        print(f"{kind}: {ratio * max(shards) / 2**20:.0f} MiB, or {ratio:.2f} shards; target 3")
    return int(max(ratios.values()) >= 3)


if __name__ == "__main__":
    sys.exit(main())
