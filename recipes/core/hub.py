"""Files from the Hugging Face hub, with its failures put in words."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recipes.core.errors import UserError

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def looks_like_hub_id(name: str) -> bool:
    """Whether a name that is not a local path could be `name` or `owner/name` on the hub."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII))


def limit_hub_traffic() -> None:
    """Libraries read these when they are imported. Without them a run sends telemetry, and on a GPU fetches
    kernels from the hub, which fails on a node with no network."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def fetch(repo: str, filename: str, revision: str | None) -> Path | None:
    """The cached copy of a model's file, downloaded if need be, or None if the model has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    with explaining_hub_errors("model", repo):
        try:
            return Path(hf_hub_download(repo, filename, revision=revision))
        except RemoteEntryNotFoundError:
            return None


def fetch_weights(name: str, revision: str | None) -> None:
    """Make sure that the weights are on this machine, so that no rank waits on another's download."""
    local = Path(name).is_dir()
    found = next((file for file in _WEIGHT_FILES if _is_at_hand(name, file, revision)), None)
    if found is None and not local:
        found = next((file for file in _WEIGHT_FILES if fetch(name, file, revision)), None)
    if found is None:
        raise UserError(f"{name} has no weights in safetensors or PyTorch format. Name a transformers model.")
    index = Path(name, found) if local else fetch(name, found, revision)
    if index is None or index.suffix != ".json":
        return
    for shard in sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())):
        if not (_is_at_hand(name, shard, revision) if local else fetch(name, shard, revision)):
            raise UserError(f"{name} lacks {shard}, which {found} lists. Copy or download the model again.")


def _is_at_hand(name: str, filename: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name, filename).is_file()
    return isinstance(try_to_load_from_cache(name, filename, revision=revision), str)


@contextmanager
def explaining_hub_errors(kind: str, repo: str) -> Iterator[None]:
    """Turn a failure to get the model or dataset `repo` into a message with the fix."""
    try:
        yield
    except Exception as error:
        if (problem := _explain(error, kind, repo)) is None:
            raise
        raise UserError(problem) from error


def _explain(error: BaseException, kind: str, repo: str) -> str | None:
    from huggingface_hub import errors, is_offline_mode

    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__

    def caused_by(*classes: type[BaseException]) -> bool:
        return any(isinstance(link, classes) for link in chain)

    statuses = {link.response.status_code for link in chain if isinstance(link, errors.HfHubHTTPError)}
    page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{repo}"
    login = "run `hf auth login` or set HF_TOKEN"
    if caused_by(errors.GatedRepoError):
        return f"the {kind} {repo} is gated. Accept its terms at {page}, then {login}."
    if caused_by(errors.RevisionNotFoundError):
        return f"the {kind} {repo} has no such revision. Check {kind}.revision against {page}."
    if caused_by(errors.RepositoryNotFoundError, errors.HFValidationError):
        return f"{repo} is neither a local path nor a {kind} on the hub. Check the name; if it is private, {login}."
    if statuses & {401, 403}:
        return f"the hub refused access to the {kind} {repo}. Check the name; if it is gated or private, {login}."
    unreachable = caused_by(errors.LocalEntryNotFoundError, ConnectionError, errors.HfHubHTTPError) or any(
        type(link).__module__.startswith("httpx") for link in chain
    )
    if unreachable:
        why = "HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub cannot be reached"
        download = f"hf download {repo}" + (" --repo-type dataset" if kind == "dataset" else "")
        return (
            f"the {kind} {repo} is not in the cache, and {why}. "
            f"Run `{download}` on a machine that shares this cache and has a network, or name a local path."
        )
    return None
