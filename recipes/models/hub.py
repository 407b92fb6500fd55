"""Fetches files from the Hugging Face hub, and turns the hub's failures into messages with a fix."""

from __future__ import annotations

import functools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recipes.core.errors import UserError, did_you_mean
from recipes.core.run import BaseModel
from recipes.system.permissions import usual_umask
from recipes.terminal.console import aside

_PROBE_SECONDS = 10
_BUSY_STATUSES = {429, 500, 502, 503, 504}
_SECONDS_BEFORE_RETRIES = (1, 4, 15)
_USUAL_LOCAL_FOLDERS = ("data", "datasets", "models", "output", "outputs", "checkpoints")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
# In order of preference: a model's single weight file, or the index that lists its shards.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class NotCached(UserError):
    """A file is needed that is not in the cache, and the hub is out of reach."""


def looks_like_hub_id(name: str) -> bool:
    """Return whether a name that is not a local path could be `name` or `owner/name` on the hub.

    A mistyped path such as `models/typo` has the form of a hub id too. It is told apart by its folder, which exists
    and either has a usual name or holds something with a similar name.
    """
    parent = Path(name).parent
    if parent == Path("runs") or not _HUB_ID.fullmatch(name):
        return False
    if "/" not in name or not parent.is_dir():
        return True

    neighbours = [entry.name for entry in parent.iterdir()]
    if parent.name in _USUAL_LOCAL_FOLDERS:
        return False
    if did_you_mean(Path(name).name, neighbours):
        return is_cached(name, None)
    return True


def limit_hub_traffic() -> None:
    """Turn off the hub's telemetry and its kernels. Call this before importing the libraries, which read it at import.

    Otherwise a run on a GPU fetches kernels from the hub, which fails on a node with no network.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def is_cached(name: str, revision: str | None) -> bool:
    """Return whether a model can be loaded from this machine alone. Such a model is not checked for updates."""
    if Path(name).is_dir():
        return True
    has_weights = _weight_file_on_disk(name, revision) is not None
    return has_weights and _is_on_disk(name, "tokenizer_config.json", revision)


@functools.cache
def hub_is_reachable() -> bool:
    """Return whether the hub answers. Ask only once, because with no network its client retries every file for 20 s."""
    from huggingface_hub import constants, get_session, is_offline_mode

    try:
        if is_offline_mode():
            return False
        return get_session().head(constants.ENDPOINT, timeout=_PROBE_SECONDS) is not None
    except Exception:
        return False


@contextmanager
def cache_only(wanted: bool = True) -> Iterator[None]:
    """Keep the Hugging Face libraries off the network inside this context, if `wanted`.

    Some calls, such as PEFT's save, have no argument for that.
    """
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = was_offline or wanted
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def fetch(repo: str, filename: str, revision: str | None, *, optional: bool = False) -> Path | None:
    """Return the cached copy of a hub model's file, downloaded if need be, or None if the model has no such file.

    If the file is not cached and the hub is out of reach, return None for an `optional` file, and else raise.
    """
    from huggingface_hub import is_offline_mode, try_to_load_from_cache

    with explaining_hub_errors("model", repo):
        cached = try_to_load_from_cache(repo, filename, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None:  # the cache remembers that the model has no such file
            return None

        offline = is_offline_mode() or not hub_is_reachable()
        if offline and optional:
            return None
        with cache_only(offline):
            return _download(repo, filename, revision)


@usual_umask()
def _download(repo: str, filename: str, revision: str | None) -> Path | None:
    """Download a file into the cache, retrying while the hub is busy. Return its path, or None if it does not exist.

    A mirror says that a file is missing with a bare 404, which the hub's client takes for a lost connection.
    """
    from huggingface_hub import errors, hf_hub_download

    pauses = list(_SECONDS_BEFORE_RETRIES)
    while True:
        try:
            return Path(hf_hub_download(repo, filename, revision=revision))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            statuses = _http_statuses(error)
            if 404 in statuses:
                return None
            busy_statuses = statuses & _BUSY_STATUSES
            if not busy_statuses or not pauses:
                raise
            pause = pauses.pop(0)
            aside(f"The hub answered {min(busy_statuses)} for {filename}. Trying again in {pause} s.")
            time.sleep(pause)


def refresh_model(name: str, revision: str | None, *, with_code: bool) -> None:
    """Move the cache on to the model's newest commit, and fetch its small files. Runs never do that by themselves."""
    with explaining_hub_errors("model", name):
        for filename in ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"):
            _download(name, filename, revision)
        if with_code:
            from huggingface_hub import snapshot_download

            snapshot_download(name, revision=revision, allow_patterns="*.py")


def fetch_weights(name: str, revision: str | None) -> None:
    """Make sure that all of a model's weights are on this machine, so that no rank waits on another's download."""
    is_local = Path(name).is_dir()
    weight_file = _weight_file_on_disk(name, revision)
    if weight_file is None and not is_local:
        fetch(name, "generation_config.json", revision, optional=True)
        weight_file = next((filename for filename in WEIGHT_FILES if fetch(name, filename, revision)), None)
    if weight_file is None:
        raise UserError(f"{name} has no weights in safetensors or PyTorch format. Name a transformers model.")

    index = _local_or_fetched(name, weight_file, revision)
    if index is None or index.suffix != ".json":  # a single file has all the weights
        return
    for shard in _shard_names(index):
        if _local_or_fetched(name, shard, revision) is None:
            raise UserError(f"{name} lacks {shard}, which {weight_file} lists. Copy or download the model again.")


def folder_of_model(model: BaseModel) -> Path:
    """Return the folder that has the model's files: its own folder, or its commit's folder in the hub's cache."""
    if model.revision:
        config_file = fetch(model.name, "config.json", model.revision)
        if config_file:
            return config_file.parent
    return Path(model.name)


def weight_files(folder: Path) -> list[Path]:
    """Return the paths of the weight files in a model's folder. If it has none, return the path that is usual."""
    for filename in WEIGHT_FILES:
        file = folder / filename
        if not file.is_file():
            continue
        if file.suffix == ".json":
            return [folder / shard for shard in _shard_names(file)]
        return [file]
    return [folder / WEIGHT_FILES[0]]


def _shard_names(index: Path) -> list[str]:
    """Return the names of the weight files that a sharded model's index file lists."""
    weight_map = json.loads(index.read_bytes())["weight_map"]
    return sorted(set(weight_map.values()))


def _weight_file_on_disk(name: str, revision: str | None) -> str | None:
    """Return the first of `WEIGHT_FILES` that this machine has for the model, or None."""
    for filename in WEIGHT_FILES:
        if _is_on_disk(name, filename, revision):
            return filename
    return None


def _is_on_disk(name: str, filename: str, revision: str | None) -> bool:
    """Return whether a model's file is in the model's local folder or, for a hub model, in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name, filename).is_file()
    return isinstance(try_to_load_from_cache(name, filename, revision=revision), str)


def _local_or_fetched(name: str, filename: str, revision: str | None) -> Path | None:
    """Return the path of a local or hub model's file, downloaded if need be, or None if the model has no such file."""
    if not Path(name).is_dir():
        return fetch(name, filename, revision)
    file = Path(name, filename)
    if file.is_file():
        return file
    return None


@contextmanager
def reading_model(name: str, revision: str | None, *, has_own_code: bool) -> Iterator[None]:
    """Wrap a call of `from_pretrained`: allow the network only if a file may be missing, and explain its failures."""
    with explaining_hub_errors("model", name):
        is_complete = is_cached(name, revision) and not has_own_code
        with cache_only(is_complete or not hub_is_reachable()):
            yield


@contextmanager
def explaining_hub_errors(kind: str, repo: str) -> Iterator[None]:
    """Turn a failure to get `repo` from the hub into a `UserError` with the fix. `kind` is "model" or "dataset"."""
    try:
        yield
    except Exception as error:
        explained = _as_user_error(error, kind, repo)
        if explained is None:
            raise
        raise explained from error


def _as_user_error(error: BaseException, kind: str, repo: str) -> UserError | None:
    """Return a `UserError` that explains why `repo` could not be had, or None if the hub did not cause `error`."""
    from huggingface_hub import errors

    page = f"https://huggingface.co/{repo}"
    if kind == "dataset":
        page = f"https://huggingface.co/datasets/{repo}"
    if _is_caused_by(error, errors.GatedRepoError):
        return UserError(f"the {kind} {repo} is gated. Accept its terms at {page}, then {_LOG_IN}.")
    if _is_caused_by(error, errors.RevisionNotFoundError):
        return UserError(f"the {kind} {repo} has no such revision. Check {kind}.revision against {page}.")
    if _is_caused_by(error, errors.RepositoryNotFoundError, errors.HFValidationError):
        return UserError(f"{repo} is neither a local path nor a {kind} on the hub. If it is private, {_LOG_IN}.")

    message = _explain_statuses(_http_statuses(error), kind, repo)
    if message:
        return UserError(message)

    if not _is_connection_failure(error):
        return None
    reason = "the hub cannot be reached"
    if os.environ.get("HF_HUB_OFFLINE", "0") != "0":
        reason = "HF_HUB_OFFLINE is set"
    return NotCached(f"the {kind} {repo} is no local path, it is not in the cache, and {reason}.")


def _explain_statuses(statuses: set[int], kind: str, repo: str) -> str | None:
    """Return a message for the HTTP statuses that the hub answered for `repo`, or None if they say nothing useful."""
    if statuses & {401, 403}:
        return f"{repo} is no local path, and the hub refused access to it. If it is gated or private, {_LOG_IN}."
    if 429 in statuses:
        return f"the hub limits this address's requests (429), so {repo} did not come. Wait, or {_LOG_IN}."
    if statuses & _BUSY_STATUSES:
        return f"the hub is in trouble (it answered {max(statuses)}), so {repo} did not come. Try again later."
    if 404 in statuses:
        return f"{repo} is no local path, and the hub or its mirror has no such {kind}."
    return None


def _is_connection_failure(error: BaseException) -> bool:
    """Return whether `error` or one of its causes says that the hub could not be reached."""
    from huggingface_hub import errors

    if _is_caused_by(error, errors.LocalEntryNotFoundError, ConnectionError, errors.HfHubHTTPError):
        return True
    return any(type(cause).__module__.startswith("httpx") for cause in _chain_of(error))


def _is_caused_by(error: BaseException, *classes: type[BaseException]) -> bool:
    """Return whether `error` or one of its causes is an instance of any of `classes`."""
    return any(isinstance(cause, classes) for cause in _chain_of(error))


def _http_statuses(error: BaseException) -> set[int]:
    """Return the status codes of the HTTP responses that `error` and its causes carry."""
    responses = [getattr(cause, "response", None) for cause in _chain_of(error)]
    return {response.status_code for response in responses if response is not None}


def _chain_of(error: BaseException) -> list[BaseException]:
    """Return `error`, the exception that led to it, the exception that led to that one, and so on."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return chain
