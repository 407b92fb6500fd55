"""The real Ollama, as a server on loopback with a store of its own."""

import contextlib
import os
import shutil
import sys
import tempfile

from recipes.export.programs import run_program, serving

PATH_WITH_OLLAMA = os.pathsep.join([f"{sys.prefix}/ollama/bin", os.environ["PATH"]])  # `make test-all` fills the first
OLLAMA = shutil.which("ollama", path=PATH_WITH_OLLAMA)


@contextlib.contextmanager
def serving_in_ollama(folder):
    """Yields a function that posts to it. The export in `folder` is its model `mine`."""
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}

        def command(port, _):
            variables["OLLAMA_HOST"] = f"127.0.0.1:{port}"
            return [OLLAMA, "serve"], variables

        with serving(command, "api/version") as post:
            run_program([OLLAMA, "create", "mine", "--file", f"{folder}/Modelfile"], "", variables)
            yield post
