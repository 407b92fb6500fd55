"""Tokens a second of `predict` and `serve`, beside llama.cpp's server and transformers' `generate_batch`.

    python benchmarks/generation.py RUN ROWS.jsonl [fp32] [bf16]

All get the same weights in the same precision, the same cores, and the `instruction` of the first 64 rows. Replies
are greedy and have up to 48 tokens. Reading the prompts is timed, and loading is not. Each figure is the best of
three turns, and all take their turn before any has its next. Exits with 1 if a ratio misses its target.
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from recipes.export.programs import Programs, serving
from recipes.system.cpu import usable_cores

PROMPTS = 64
PROMPTS_OF_ONE_CLIENT = 12
LIMIT = 48
TURNS = 3
TARGETS = [
    ("predict", "llama-server, 32 clients", 1.0),
    ("predict", "generate_batch", 1.0),
    ("serve, 8 clients", "llama-server, 8 clients", 1.0),
    ("serve, 1 client", "llama-server, 1 client", 0.7),
    ("serve, 8 clients", "serve, 1 client", 2.0),
]
# Runs `predict` as it is, and prints the tokens of its replies over the time from its first batch to its last.
TIMED_PREDICT = """
import atexit, runpy, time
from recipes.inference.responder import Responder
replies, times, tokens = Responder.replies, [], []
def timed(*arguments, **options):
    times.append(time.perf_counter())
    found = replies(*arguments, **options)
    times.append(time.perf_counter())
    tokens.extend(len(reply.ids) for reply in found)
    return found
Responder.replies = timed
atexit.register(lambda: print(sum(tokens) / (times[-1] - times[0])))
runpy.run_module("recipes.predict", run_name="__main__")
"""
GENERATE_BATCH = f"""
import json, sys, time
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
chats = [[dict(role="user", content=json.loads(line)["prompt"])] for line in open(sys.argv[2])]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
greedy = GenerationConfig(max_new_tokens={LIMIT}, do_sample=False, eos_token_id=model.generation_config.eos_token_id)
batching = ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=256)
began = time.perf_counter()
results = model.generate_batch(prompts, greedy, continuous_batching_config=batching, progress_bar=False)
print(sum(len(result.generated_tokens) for result in results.values()) / (time.perf_counter() - began))
"""


def printed_figure(*arguments):
    """Runs Python, and returns the number on its last line."""
    printed = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout
    return float(printed.splitlines()[-1])


def by_predict(run, precision, rows):
    with tempfile.TemporaryDirectory() as scratch:
        settings = [f"dataset.path={rows}", f"to={scratch}/out.jsonl", f"max_new_tokens={LIMIT}"]
        return printed_figure("-c", TIMED_PREDICT, f"run={run}", f"precision={precision}", *settings), None


@contextmanager
def our_server(run, precision):
    """Yields a function that posts to `serve`."""
    line = [sys.executable, "-m", "recipes.serve", f"run={run}", f"precision={precision}", "port=0", "json=true"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        url = json.loads(server.stdout.readline())["url"].removesuffix("v1")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            yield lambda path, **body: json.load(direct.open(url + path, json.dumps(body).encode()))
        finally:
            server.terminate()


def llama_server(file, slots):
    def command(port, key):
        sizes = ["--parallel", slots, "--ctx-size", 512 * slots, "--threads", usable_cores()]
        return [Programs().find("llama-server"), "-m", file, "--jinja", "--port", port, *sizes], {"LLAMA_API_KEY": key}

    return serving(command, "health")


def by_server(start, clients, prompts):
    """Each client sends its next prompt when it has its reply. Returns the tokens a second, and the replies."""
    with start() as post, ThreadPoolExecutor(clients) as pool:

        def ask(prompt):
            messages = [{"role": "user", "content": prompt}]
            return post("v1/chat/completions", messages=messages, max_tokens=LIMIT, temperature=0)

        ask("Are you there?")
        began = time.perf_counter()
        answers = list(pool.map(ask, prompts))
        seconds = time.perf_counter() - began
    tokens = sum(answer["usage"]["completion_tokens"] for answer in answers)
    return tokens / seconds, [answer["choices"][0]["message"]["content"] for answer in answers]


def compare(run, prompts, precision, scratch):
    """Prints each one's speed and the ratios, and returns whether all targets hold."""
    rows, merged, gguf = f"{scratch}/rows.jsonl", f"{scratch}/merged", f"{scratch}/gguf"
    Path(rows).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    for settings in ([f"to={merged}"], [f"to={gguf}", "format=gguf", "check=false"]):
        line = [sys.executable, "-m", "recipes.export", f"run={run}", f"precision={precision}", *settings]
        subprocess.run(line, capture_output=True, check=True)

    few = prompts[:PROMPTS_OF_ONE_CLIENT]
    ours = partial(our_server, run, precision)
    theirs = partial(llama_server, f"{gguf}/model.gguf")
    contenders = {
        "predict": partial(by_predict, run, precision, rows),
        "generate_batch": lambda: (printed_figure("-c", GENERATE_BATCH, merged, rows), None),
        "llama-server, 32 clients": partial(by_server, partial(theirs, 32), 32, prompts),
        "serve, 8 clients": partial(by_server, ours, 8, prompts),
        "llama-server, 8 clients": partial(by_server, partial(theirs, 8), 8, prompts),
        "serve, 1 client": partial(by_server, ours, 1, few),
        "llama-server, 1 client": partial(by_server, partial(theirs, 1), 1, few),
    }
    speeds, replies = dict.fromkeys(contenders, 0.0), {}
    for turn in range(TURNS):
        for name, measure in contenders.items():
            speed, replies[name] = measure()
            speeds[name] = max(speeds[name], speed)
            print(f"{precision}, turn {turn + 1}, {name}: {speed:.1f}", file=sys.stderr, flush=True)

    print(f"{precision}, tokens a second; cores: {usable_cores()}")
    for name, speed in speeds.items():
        print(f"  {name}: {speed:.1f}")
    for name, other, target in TARGETS:
        print(f"  {name} over {other}: {speeds[name] / speeds[other]:.2f}x, and the target is {target}x")
    pairs = zip(replies["serve, 1 client"], replies["serve, 8 clients"], strict=False)
    same = sum(alone == shared for alone, shared in pairs)
    print(f"  replies that are the same alone and among 8: {same} of {len(few)}")
    return all(speeds[name] >= target * speeds[other] for name, other, target in TARGETS)


def main():
    run, rows, *precisions = sys.argv[1:]
    prompts = [json.loads(line)["instruction"] for line in Path(rows).read_text().splitlines()[:PROMPTS]]
    held = []
    for precision in precisions or ["fp32", "bf16"]:
        with tempfile.TemporaryDirectory() as scratch:
            held.append(compare(run, prompts, precision, scratch))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
