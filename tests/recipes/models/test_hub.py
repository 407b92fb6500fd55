"""The real hub client, against a server on this machine that refuses as the hub does."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.runs import free_port, python

FETCH = """
import sys
from recipes import UserError
from recipes.models.hub import fetch
try:
    fetch(sys.argv[1], "config.json", None)
except UserError as error:
    print(error)
"""


class Refusing(BaseHTTPRequestHandler):
    """Answers every request as the hub does for a gated or a missing repository."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.fixture
def hub():
    """Run the refusing server, and yield its port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.processes
@pytest.mark.parametrize(
    ("name", "is_up", "expected"),
    [
        ("owner/gated", True, "is gated. Accept its terms"),
        ("owner/missing", True, "neither a local path nor a model on the hub"),
        ("owner/model", False, "the hub cannot be reached"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(name, is_up, expected, hub, tmp_path):
    port = hub if is_up else free_port()
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "NO_PROXY": "127.0.0.1",
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path),
        "HF_TOKEN": "",
    }
    assert expected in python("-c", FETCH, name, env=environment).stdout
