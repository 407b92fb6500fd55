"""`push=`: an export goes to the Hugging Face hub."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import Any

from recipes.core.errors import RunError, UserError, first_line


def check_push(repo: str, *, private: bool) -> None:
    """Before the work is done. Nothing is made on the hub yet."""
    from huggingface_hub import HfApi, get_token

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        raise UserError(f"push={repo}: expected a repository on the hub, as in push=your-name/my-model.")
    if not get_token():
        raise UserError("push= needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    try:
        api = HfApi()
        api.whoami()
        there = api.model_info(repo) if api.repo_exists(repo) else None
    except Exception as error:
        raise UserError(
            f"cannot push to {repo}: {first_line(error)}\nCheck the network and `hf auth login`."
        ) from error
    if there and private and not there.private:
        raise UserError(f"{repo} exists and is public. Name another, or add private=false to publish the model.")
    if there and holds_a_model(there):
        raise UserError(f"{repo} holds a model already. Name another, or export without push= and use `hf upload`.")


def holds_a_model(repository: Any) -> bool:
    """By the hub's `ModelInfo`."""
    return any(file.rfilename.endswith((".safetensors", ".gguf", ".bin")) for file in repository.siblings or ())


def push(export: Path, repo: str, *, private: bool, revision: str | None = None) -> str:
    """Returns its address."""
    from huggingface_hub import HfApi

    try:
        api = HfApi()
        address = api.create_repo(repo, private=private, exist_ok=True)
        if export.is_dir():
            api.upload_folder(repo_id=repo, folder_path=export, revision=revision)
        else:
            api.upload_file(repo_id=repo, path_or_fileobj=export, path_in_repo=export.name)
    except Exception as error:
        again = shlex.join(["hf", "upload", repo, str(export), *["."] * export.is_dir(), *["--private"] * private])
        raise RunError(f"the push failed: {first_line(error)}\n{export} is whole. To try again:\n{again}") from error
    return str(address)
