"""Files from the Hugging Face hub, with its failures put in words."""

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
_BUSY, _PAUSES = {429, 500, 502, 503, 504}, (1, 4, 15)  # statuses, and the seconds before each new try
_LOCAL_FOLDERS = ("data", "datasets", "models", "output", "outputs", "checkpoints")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class NotCached(UserError):
    """Something is needed from the hub, which is out of reach."""


def looks_like_hub_id(name: str) -> bool:
    """Whether a name that is not a local path could be `name` or `owner/name` on the hub."""
    parent = Path(name).parent
    if parent == Path("runs") or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII):
        return False
    if "/" in name and parent.is_dir():  # `models/typo` has the form of one, but is a slip
        beside = [entry.name for entry in parent.iterdir()]
        if parent.name in _LOCAL_FOLDERS or (did_you_mean(Path(name).name, beside) and not is_cached(name, None)):
            return False
    return True


def limit_hub_traffic() -> None:
    """Libraries read these when they are imported. Without them a run sends telemetry, and on a GPU fetches
    kernels from the hub, which fails on a node with no network."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def is_cached(name: str, revision: str | None) -> bool:
    """Whether a model can be loaded from this machine alone. Such a model is not checked for updates."""
    has_weights = any(_is_at_hand(name, file, revision) for file in WEIGHT_FILES)
    return Path(name).is_dir() or (has_weights and _is_at_hand(name, "tokenizer_config.json", revision))


@functools.cache
def hub_is_reachable() -> bool:
    """Asked once, because with no network the hub's client retries every file for 20 s."""
    from huggingface_hub import constants, get_session, is_offline_mode

    try:
        return not is_offline_mode() and get_session().head(constants.ENDPOINT, timeout=_PROBE_SECONDS) is not None
    except Exception:
        return False


@contextmanager
def cache_only(wanted: bool = True) -> Iterator[None]:
    """Keep the libraries off the network for a while. Some calls, such as PEFT's save, have no argument for that."""
    from huggingface_hub import constants

    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = before or wanted
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def fetch(repo: str, filename: str, revision: str | None, *, optional: bool = False) -> Path | None:
    """The cached copy of a model's file, downloaded if need be, or None if the model has no such file."""
    from huggingface_hub import is_offline_mode, try_to_load_from_cache

    with explaining_hub_errors("model", repo):
        cached = try_to_load_from_cache(repo, filename, revision=revision)
        if cached is not None:  # the cache also remembers which files do not exist
            return Path(cached) if isinstance(cached, str) else None
        offline = is_offline_mode() or not hub_is_reachable()
        with cache_only(offline):
            return None if offline and optional else _download(repo, filename, revision)


@usual_umask()
def _download(repo: str, filename: str, revision: str | None) -> Path | None:
    """A mirror says that a file is missing with a bare 404, which the hub's client takes for a lost connection."""
    from huggingface_hub import errors, hf_hub_download

    for pause in (*_PAUSES, None):
        try:
            return Path(hf_hub_download(repo, filename, revision=revision))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if 404 in (statuses := _statuses(error)):
                return None
            if pause is None or not (busy := statuses & _BUSY):
                raise
            aside(f"The hub answered {min(busy)} for {filename}. Trying again in {pause} s.")
            time.sleep(pause)
    return None


def refresh_model(name: str, revision: str | None, *, with_code: bool) -> None:
    """Move the cache on to the newest commit, and fetch its small files. Runs never do that by themselves."""
    with explaining_hub_errors("model", name):
        for filename in ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"):
            _download(name, filename, revision)
        if with_code:
            from huggingface_hub import snapshot_download

            snapshot_download(name, revision=revision, allow_patterns="*.py")


def fetch_weights(name: str, revision: str | None) -> None:
    """Make sure that the weights are on this machine, so that no rank waits on another's download."""
    local = Path(name).is_dir()
    found = next((file for file in WEIGHT_FILES if _is_at_hand(name, file, revision)), None)
    if found is None and not local:
        fetch(name, "generation_config.json", revision, optional=True)
        found = next((file for file in WEIGHT_FILES if fetch(name, file, revision)), None)
    if found is None:
        raise UserError(f"{name} has no weights in safetensors or PyTorch format. Name a transformers model.")
    index = Path(name, found) if local else fetch(name, found, revision)
    if index is None or index.suffix != ".json":
        return
    for shard in _shards(index):
        if not (_is_at_hand(name, shard, revision) if local else fetch(name, shard, revision)):
            raise UserError(f"{name} lacks {shard}, which {found} lists. Copy or download the model again.")


def files_of(model: BaseModel) -> Path:
    """The folder that has its weights."""
    config = fetch(model.name, "config.json", model.revision) if model.revision else None
    return config.parent if config else Path(model.name)


def weight_files(folder: Path) -> list[Path]:
    found = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), folder / WEIGHT_FILES[0])
    return [folder / name for name in _shards(found)] if found.suffix == ".json" else [found]


def _shards(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _is_at_hand(name: str, filename: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name, filename).is_file()
    return isinstance(try_to_load_from_cache(name, filename, revision=revision), str)


@contextmanager
def reading_model(name: str, revision: str | None, *, has_own_code: bool) -> Iterator[None]:
    """Around a `from_pretrained`: use the network only if something may be missing, and explain its failures."""
    with explaining_hub_errors("model", name):
        is_complete = is_cached(name, revision) and not has_own_code
        with cache_only(is_complete or not hub_is_reachable()):
            yield


@contextmanager
def explaining_hub_errors(kind: str, repo: str) -> Iterator[None]:
    """Turn a failure to get the model or dataset `repo` into a message with the fix."""
    try:
        yield
    except Exception as error:
        if (problem := _explain(error, kind, repo)) is None:
            raise
        raise problem from error


def _causes(error: BaseException) -> list[BaseException]:
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return chain


def _statuses(error: BaseException) -> set[int]:
    responses = (getattr(link, "response", None) for link in _causes(error))
    return {response.status_code for response in responses if response is not None}


def _explain(error: BaseException, kind: str, repo: str) -> UserError | None:
    from huggingface_hub import errors

    chain, statuses = _causes(error), _statuses(error)

    def caused_by(*classes: type[BaseException]) -> bool:
        return any(isinstance(link, classes) for link in chain)

    page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{repo}"
    login = "run `hf auth login` or set HF_TOKEN"
    if caused_by(errors.GatedRepoError):
        return UserError(f"the {kind} {repo} is gated. Accept its terms at {page}, then {login}.")
    if caused_by(errors.RevisionNotFoundError):
        return UserError(f"the {kind} {repo} has no such revision. Check {kind}.revision against {page}.")
    if caused_by(errors.RepositoryNotFoundError, errors.HFValidationError):
        return UserError(f"{repo} is neither a local path nor a {kind} on the hub. If it is private, {login}.")
    if statuses & {401, 403}:
        return UserError(
            f"{repo} is no local path, and the hub refused access to it. If it is gated or private, {login}."
        )
    if 429 in statuses:
        return UserError(f"the hub limits this address's requests (429), so {repo} did not come. Wait, or {login}.")
    if statuses & _BUSY:
        return UserError(
            f"the hub is in trouble (it answered {max(statuses)}), so {repo} did not come. Try again later."
        )
    if 404 in statuses:
        return UserError(f"{repo} is no local path, and the hub or its mirror has no such {kind}.")
    unreachable = caused_by(errors.LocalEntryNotFoundError, ConnectionError, errors.HfHubHTTPError) or any(
        type(link).__module__.startswith("httpx") for link in chain
    )
    if unreachable:
        why = "HF_HUB_OFFLINE is set" if os.environ.get("HF_HUB_OFFLINE", "0") != "0" else "the hub cannot be reached"
        return NotCached(f"the {kind} {repo} is no local path, it is not in the cache, and {why}.")
    return None
