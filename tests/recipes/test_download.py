"""The real hub client, against a server on this machine that serves the tiny model as the hub would."""

import hashlib
import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.runs import python

COMMIT = "c" * 40


@pytest.fixture
def hub(tiny_model):
    class Serving(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path)
            name = self.path.partition("?")[0].partition("/resolve/")[2].partition("/")[2]
            is_found = name and (tiny_model / name).is_file()
            body = (tiny_model / name).read_bytes() if is_found else b""
            self.send_response(200 if is_found else 404)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for header, value in (headers if is_found else headers | {"X-Error-Code": "EntryNotFound"}).items():
                self.send_header(header, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Serving) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.processes
def test_a_cache_miss_prints_the_command_after_which_a_run_touches_no_network(hub, small_run, tmp_path):
    run = ["-m", "recipes.sft", *small_run["sft"][1:], "model.name=owner/tiny"]
    cache = {"HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
    online = cache | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}

    suggested = shlex.split(python(*run, env=cache, code=2).stderr.splitlines()[-1])
    report = json.loads(python(*suggested[1:], "json=true", env=online).stdout)
    assert (suggested[2], report["revision"]) == ("recipes.download", COMMIT)

    hub.requests.clear()
    python(*run, env=online)
    assert hub.requests == []
