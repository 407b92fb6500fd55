"""A server on this machine that serves folders as the hub serves models."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c" * 40


class _Serving(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        repo, _, rest = self.path.partition("?")[0].removeprefix("/").partition("/resolve/")
        file = Path(server.folders.get(repo, "/nowhere"), rest.partition("/")[2])
        body = file.read_bytes() if file.is_file() else b""
        status = server.troubles.pop(0) if rest and server.troubles else 200 if file.is_file() else 404
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        if status != 200:
            body, is_told = b"", status == 404 and not server.is_mirror
            headers = headers | {"X-Error-Code": "EntryNotFound"} if is_told else {}
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(folders, *, is_mirror=False):
    """A mirror does not say why a file is not found. `troubles` are the statuses of the next answers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Serving) as server:
        server.folders, server.is_mirror, server.requests, server.troubles = folders, is_mirror, [], []
        server.environment = {"HF_HOME": str(Path("hub-cache").resolve()), "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
        server.environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
