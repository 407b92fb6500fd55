"""Does `serve` keep its clients apart under load, and does its memory return to its level afterwards?

    python benchmarks/serve_load.py RUN

In each of three waves, 50 clients send 200 requests. A tenth have a prompt of 3.9 MB, a tenth are past the limit of a
request, and a fifth leave in the middle of their stream. Each of the others must be answered with its own number, to
which a schema holds the reply's start. Exits with 1 if one is not, or if the memory ends over 10% above its level.
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil

WAVES, REQUESTS, CLIENTS = 3, 200, 50
KINDS = ["whole"] * 3 + ["streamed"] * 3 + ["leaving"] * 2 + ["too many tokens", "too many bytes"]
SECONDS_TO_SETTLE = 3


def ask(client, text, **options):
    return client.chat.completions.create(model="tuned", messages=[{"role": "user", "content": text}], **options)


def outcome(client, number):
    """Sends one request, and returns its kind and whether the server did right by it."""
    kind = KINDS[number % len(KINDS)]
    question = "Tell me about the sea. " * random.Random(number).randint(1, 12)
    schema = {"type": "string", "pattern": f"^{number}: "}
    options = {"max_tokens": 16, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    try:
        if kind == "whole":
            reply = ask(client, question, **options).choices[0].message.content
        elif kind == "streamed":
            chunks = ask(client, question, stream=True, **options)
            reply = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        elif kind == "leaving":
            with ask(client, question, stream=True) as stream:
                return kind, len(list(zip(range(3), stream, strict=False))) == 3
        else:
            ask(client, "sea " * (975_000 if kind == "too many tokens" else 1_200_000))
            return kind, False
    except openai.APIStatusError as error:
        expected = {"too many tokens": "context_length_exceeded", "too many bytes": "request_too_large"}
        return kind, error.code == expected.get(kind)
    return kind, reply.lstrip().startswith(f'"{number}: ')


def settled_mib(process):
    time.sleep(SECONDS_TO_SETTLE)
    return process.memory_info().rss / 2**20


def main():
    line = [sys.executable, "-m", "recipes.serve", f"run={sys.argv[1]}", "port=0", "json=true"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as server, ThreadPoolExecutor(CLIENTS) as pool:
        url, direct = json.loads(server.stdout.readline())["url"], openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)
        process = psutil.Process(server.pid)
        try:
            outcome(client, 0)
            level = settled_mib(process)
            began = time.perf_counter()
            outcome(client, KINDS.index("too many tokens"))
            print(f"after one request: {level:.0f} MiB; 3.9 MB are refused in {time.perf_counter() - began:.2f} s")

            wrong = Counter()
            for wave in range(WAVES):
                numbers = range(wave * REQUESTS, (wave + 1) * REQUESTS)
                pending = [pool.submit(outcome, client, number) for number in numbers]
                peak = 0
                while not all(request.done() for request in pending):
                    peak = max(peak, process.memory_info().rss / 2**20)
                    time.sleep(0.05)
                wrong.update(kind for kind, is_right in (request.result() for request in pending) if not is_right)
                after = settled_mib(process)
                print(f"wave {wave + 1}: {peak:.0f} MiB at the peak, then {after:.0f}: {after / level:.2f}x its level")
        finally:
            server.terminate()
    print(f"requests that were answered wrongly: {dict(wrong) or 0}")
    return int(bool(wrong) or after > 1.1 * level)


if __name__ == "__main__":
    sys.exit(main())
