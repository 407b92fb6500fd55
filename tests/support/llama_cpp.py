"""The real llama.cpp, as a server on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request

from tests.support.runs import free_port

# `make test-all` puts it in the environment's folder.
SERVER = shutil.which("llama-server", path=os.pathsep.join([f"{sys.prefix}/llama.cpp/bin", os.environ["PATH"]]))
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(file):
    """Yields a function that posts to it. Its cache is in fp32, so that little is rounded."""
    port = free_port()
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--no-warmup", "--parallel", "1"]
    arguments = [SERVER, "--model", file, "--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 256]

    def post(path, **body):
        data, kind = json.dumps(body).encode(), {"Content-Type": "application/json"}
        return json.load(
            _DIRECT.open(urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, kind), timeout=300)
        )

    with open(f"{file}.log", "w+") as log:  # noqa: PTH123
        server = subprocess.Popen([*map(str, arguments), *exact], stdout=log, stderr=log)
        try:
            for _ in range(3000):
                with contextlib.suppress(OSError):
                    post("tokenize", content="a")
                    break
                assert server.poll() is None, log.seek(0) or log.read()[-2000:]
                time.sleep(0.05)
            yield post
        finally:
            server.kill()
            server.wait()
