"""`predict` against a plain `generate` loop; killed halfway; and at ten times the rows.

    python benchmarks/predicting.py RUN PROMPTS.jsonl

It takes the first 200 prompts. Both sides are whole processes, with their imports and loading.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT = 48
LOOP = f"""
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
for line in open(sys.argv[2]):
    chat = [dict(role="user", content=json.loads(line)["prompt"])]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens={LIMIT}, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    print(json.dumps(tokenizer.decode(output, skip_special_tokens=True)))
"""


def measured(line):
    """Its seconds, its peak memory in MiB, and what it printed."""
    began = time.monotonic()
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - began, usage.ru_maxrss / 1024, printed


def main():
    run, rows = f"run={sys.argv[1]}", Path(sys.argv[2]).read_text().splitlines(keepends=True)[:200]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "few.jsonl").write_text("".join(rows))
        Path(scratch, "many.jsonl").write_text("".join(rows * 10))

        def predict(source, to):
            files = [f"dataset.path={scratch}/{source}.jsonl", f"to={scratch}/{to}.jsonl"]
            return [sys.executable, "-m", "recipes.predict", run, *files, f"max_new_tokens={LIMIT}"]

        subprocess.check_output([sys.executable, "-m", "recipes.export", run, f"to={scratch}/merged"])
        loop, _, printed = measured([sys.executable, "-c", LOOP, f"{scratch}/merged", f"{scratch}/few.jsonl"])
        seconds, memory, _ = measured(predict("few", "whole"))
        whole = Path(scratch, "whole.jsonl").read_text()
        pairs = zip(whole.splitlines(), printed.splitlines(), strict=True)
        same = sum(json.loads(ours)["prediction"] == json.loads(theirs) for ours, theirs in pairs)
        print(f"the loop {loop:.0f} s, predict {seconds:.0f} s: {loop / seconds:.1f}x; {same} replies are the same")

        with subprocess.Popen(predict("few", "killed")) as process:
            time.sleep(0.6 * seconds)
            process.kill()
        assert not Path(scratch, "killed.jsonl").exists()
        rest = measured(predict("few", "killed"))[0]
        print(
            f"killed, it takes {rest:.0f} s more; the same file: {Path(scratch, 'killed.jsonl').read_text() == whole}"
        )
        print(f"peak memory: {memory:.0f} MiB, and {measured(predict('many', 'more'))[1]:.0f} at ten times the rows")


if __name__ == "__main__":
    main()
