"""`tunewright serve` in a process of its own, with OpenAI's client."""

import contextlib
import json
import os
import signal
import time

import openai

from tests.support import forked


@contextlib.contextmanager
def served(*arguments, key="none"):
    server = forked.Python(
        "-m", "recipes", "serve", *arguments, "port=0", "json=true", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    try:
        while not server.stdout.endswith("}\n"):
            assert server.returncode is None, server.stderr
            time.sleep(0.05)
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=json.loads(server.stdout)["url"], api_key=key, max_retries=0, http_client=direct)
        os.kill(server.pid, signal.SIGTERM)
        assert server.finish(30).returncode == 0, server.stderr
    finally:
        server.kill()
