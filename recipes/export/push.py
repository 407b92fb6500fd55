"""`push=`: an export goes to the Hugging Face hub."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recipes.core.errors import RunError, UserError, first_line


def check_push(repo: str, *, private: bool) -> None:
    """Raise a `UserError` if a push to `repo` would fail, publish a private model or overwrite another model.

    It is called before the export's work is done, and creates nothing on the hub.
    """
    from huggingface_hub import HfApi, get_token

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        raise UserError(f"push={repo}: expected a repository on the hub, as in push=your-name/my-model.")
    if not get_token():
        raise UserError("push= needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    try:
        api = HfApi()
        api.whoami()
        if not api.repo_exists(repo):
            return
        existing = api.model_info(repo)
    except Exception as error:
        raise UserError(
            f"cannot push to {repo}: {first_line(error)}\nCheck the network and `hf auth login`."
        ) from error

    if private and not existing.private:
        raise UserError(f"{repo} exists and is public. Name another, or add private=false to publish the model.")
    if holds_a_model(existing):
        raise UserError(f"{repo} holds a model already. Name another, or export without push= and use `hf upload`.")


def holds_a_model(model_info: Any) -> bool:
    """Return whether the repository that the hub's `ModelInfo` describes has a file of weights."""
    files = model_info.siblings or ()
    return any(file.rfilename.endswith((".safetensors", ".gguf", ".bin")) for file in files)


def push(
    export: Path, repo: str, *, private: bool, revision: str | None = None, files_beside: Sequence[Path] = ()
) -> str:
    """Upload a folder, or a file and the `files_beside` it, to `repo` on the hub. Return the repository's address.

    The repository is created if it does not exist.
    """
    from huggingface_hub import HfApi

    paths = [*files_beside, export]
    try:
        api = HfApi()
        address = api.create_repo(repo, private=private, exist_ok=True)
        if export.is_dir():
            api.upload_folder(repo_id=repo, folder_path=export, revision=revision)
        else:
            for file in paths:
                api.upload_file(repo_id=repo, path_or_fileobj=file, path_in_repo=file.name)
    except Exception as error:
        retry = "\n".join(_upload_command(path, repo, private=private) for path in paths)
        raise RunError(f"the push failed: {first_line(error)}\n{export} is whole. To try again:\n{retry}") from error
    return str(address)


def _upload_command(export: Path, repo: str, *, private: bool) -> str:
    """Return the shell command with which the user can upload the export by hand."""
    words = ["hf", "upload", repo, str(export)]
    if export.is_dir():
        words.append(".")  # into the repository's root
    if private:
        words.append("--private")
    return shlex.join(words)
