"""Does every way of using a run give the model the same tokens, and get the same reply?

    python benchmarks/same_replies.py RUN PROMPTS.jsonl

It asks the first ten prompts, and sets nothing but a reply's length. llama.cpp and Ollama must be on PATH. Exits with 1
if any tokens differ. A reply that differs is printed with the gap between the two likeliest tokens where it parts,
which shows a near tie.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes.export.programs import run_program, serving

LIMIT = 40
# Runs a command as it is, and writes down each prompt that reaches the model.
WATCHED = """
import json, runpy, sys
from recipes.models.batch import Batch
log, name = sys.argv.pop(1), sys.argv.pop(1)
batch_of = Batch.of
def watched(model, prompts):
    with open(log, "a") as file:
        for prompt in prompts:
            print(json.dumps(list(prompt)), file=file)
    return batch_of(model, prompts)
Batch.of = watched
runpy.run_module("recipes." + name, run_name="__main__")
"""


def asking(prompt):
    return [{"role": "user", "content": prompt}]


def watched(scratch, name, *arguments):
    return [sys.executable, "-c", WATCHED, f"{scratch}/{name}.ids", name, *arguments, "json=true"]


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def by_chat(run, prompts, scratch):
    lines = (watched(scratch, "chat", run, f"prompt={one}", f"max_new_tokens={LIMIT}") for one in prompts)
    replies = [json.loads(subprocess.check_output(line))["reply"] for line in lines]
    return lines_of(f"{scratch}/chat.ids"), replies


def by_predict(run, prompts, scratch):
    Path(scratch, "in.jsonl").write_text("".join(json.dumps({"prompt": one}) + "\n" for one in prompts))
    files = [f"dataset.path={scratch}/in.jsonl", f"to={scratch}/out.jsonl"]
    subprocess.check_output(watched(scratch, "predict", run, *files, f"max_new_tokens={LIMIT}"))
    return lines_of(f"{scratch}/predict.ids"), [row["prediction"] for row in lines_of(f"{scratch}/out.jsonl")]


def by_serve(run, prompts, scratch):
    with subprocess.Popen(watched(scratch, "serve", run, "port=0"), stdout=subprocess.PIPE) as server:
        url, direct = json.loads(server.stdout.readline())["url"], openai.DefaultHttpxClient(trust_env=False)
        create = openai.OpenAI(base_url=url, api_key="none", http_client=direct).chat.completions.create
        streams = (create(model="tuned", messages=asking(one), max_tokens=LIMIT, stream=True) for one in prompts)
        replies = ["".join(one.delta.content or "" for part in stream for one in part.choices) for stream in streams]
        server.terminate()
    return lines_of(f"{scratch}/serve.ids")[-len(prompts) :], replies  # the first are those of its trial at the start


def by_llama_cpp(prompts, folder):
    def command(port, key):
        return ["llama-server", "-m", f"{folder}/model.gguf", "--jinja", "--port", port], {"LLAMA_API_KEY": key}

    with serving(command, "health") as post:
        texts = [post("apply-template", messages=asking(one))["prompt"] for one in prompts]
        said = [post("v1/chat/completions", messages=asking(one), max_tokens=LIMIT) for one in prompts]
        ids = [post("tokenize", content=text, add_special=True)["tokens"] for text in texts]
    return ids, [one["choices"][0]["message"]["content"] for one in said]


def by_ollama(prompts, folder):
    variables = {"HOME": folder, "OLLAMA_MODELS": f"{folder}/store", "OLLAMA_NO_CLOUD": "1"}

    def command(port, _):
        variables["OLLAMA_HOST"] = f"127.0.0.1:{port}"
        return ["ollama", "serve"], variables

    with serving(command, "api/version") as post:
        run_program(["ollama", "create", "mine", "--file", f"{folder}/Modelfile"], "", os.environ | variables)
        options = {"num_predict": LIMIT}
        said = [post("api/generate", model="mine", prompt=one, stream=False, options=options) for one in prompts]
    return [one["context"][: one["prompt_eval_count"]] for one in said], [one["response"] for one in said]


def main():
    run, prompts = f"run={sys.argv[1]}", [row["prompt"] for row in lines_of(sys.argv[2])[:10]]
    with tempfile.TemporaryDirectory() as scratch:
        for name, setting in {"merged": "format=auto", "gguf": "format=gguf", "small": "quantize=q4_k_m"}.items():
            subprocess.check_call([sys.executable, "-m", "recipes.export", run, f"to={scratch}/{name}", setting])
        model, tokenizer = (kind.from_pretrained(f"{scratch}/merged") for kind in (AutoModelForCausalLM, AutoTokenizer))
        ids = [tokenizer.apply_chat_template(asking(one), add_generation_prompt=True)["input_ids"] for one in prompts]
        options = {"max_new_tokens": LIMIT, "output_logits": True, "return_dict_in_generate": True}
        expected = [model.generate(torch.tensor([one]), **options) for one in ids]
        found = {
            "chat": by_chat(run, prompts, scratch),
            "predict": by_predict(run, prompts, scratch),
            "serve": by_serve(run, prompts, scratch),
            "llama.cpp": by_llama_cpp(prompts, f"{scratch}/gguf"),
            "Ollama": by_ollama(prompts, f"{scratch}/gguf"),
            "llama.cpp, q4_k_m": by_llama_cpp(prompts, f"{scratch}/small"),
            "Ollama, q4_k_m": by_ollama(prompts, f"{scratch}/small"),
        }
    for name, (seen, replies) in found.items():
        differences = []
        for prompt, output, reply in zip(ids, expected, replies, strict=True):
            new = output.sequences[0, len(prompt) :].tolist()
            if (text := tokenizer.decode(new, skip_special_tokens=True)).strip() != reply.strip():
                at = next((at for at in range(len(new)) if not reply.startswith(tokenizer.decode(new[: at + 1]))), -1)
                first, second = output.logits[at][0].topk(2).values
                differences.append(f"  {reply!r}, not {text!r}: a gap of {first - second:.4f}")
        print(
            f"{name}: the same tokens in {sum(one in seen for one in ids)}, the same reply to {10 - len(differences)}"
        )
        print(*differences, sep="\n", end="\n" * bool(differences))
    return int(not all(one in seen for seen, _ in found.values() for one in ids))


if __name__ == "__main__":
    sys.exit(main())
