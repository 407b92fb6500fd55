"""`run=DIR`: a finished run, for the commands that use its model. The folder is data, and no code in it runs."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from recipes.config.compose import compose
from recipes.config.plugins import plugin_class, provided
from recipes.config.presets import is_built_in
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.config import (
    RECIPES,
    AdapterConfig,
    Config,
    DatasetConfig,
    ModelConfig,
    Precision,
    QuantizationConfig,
    expand_home,
)
from recipes.core.errors import UserError, first_line, missing_path
from recipes.core.quantizer import Quantizer
from recipes.core.run import BaseModel, Recipe, Summary
from recipes.models.base_model import folder_digest
from recipes.models.hub import fetch, fetch_weights, reading_model
from recipes.models.storage import Storage
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.earlier_run import resolve_with_adapter
from recipes.run_folder.folder import CONFIG, MODEL, finished_summary, is_run_folder, read_record, reading_record
from recipes.run_folder.paths import find_paths, where_now
from recipes.terminal.console import command_line

if TYPE_CHECKING:
    from peft import LoraConfig

_NAMES_A_KERNEL = re.compile(r'_implementation\w*": (\{[^}]*|"[^"]*)/')
_IF_TRUSTED = "If you trust where the folder came from, add allow_code=true."


@dataclass(frozen=True)
class FinishedRun:
    folder: Path
    result: Path  # its model
    record: dict[str, Any]  # config.yaml
    summary: Summary
    model: ModelConfig
    dataset: DatasetConfig
    adapter: AdapterConfig
    precision: Precision
    quantization: QuantizationConfig
    plugins: tuple[str, ...]  # those that are not built in, and so are not run
    allows_code: bool
    moved_base: Path | None  # where the user says that the base model or the earlier run is now

    @property
    def recipe(self) -> str:
        return self.record["run"]["recipe"]

    def trained_by(self, named: str = "") -> Recipe:
        """A user's recipe is code, so the one that the folder names is imported only with consent."""
        if (file := self.record["run"].get("recipe_file")) and not (named or self.allows_code):
            raise UserError(f"{self.folder} was trained by {file}. Name that with recipe=FILE. {_IF_TRUSTED}")
        if (recipe := find_recipe(named or str(file or self.recipe))).name != self.recipe:
            raise UserError(f"{self.folder} was trained by {self.recipe}, not {recipe.name}. Name its recipe=FILE.")
        return recipe

    @functools.cached_property
    def storage(self) -> Storage:
        name, entries = self.quantization.name, self.record["plugins"]
        if name == Quantizer.name:
            return Storage(self.precision, Quantizer())
        if name not in (known := provided(Quantizer)) and self.allows_code:
            known = provided(Quantizer, [plugin_class(f"plugins.{key}", entries[key]) for key in self.plugins])
        if name not in known:
            raise UserError(f"{self.folder} needs the plugin that provides quantization={name}. {_IF_TRUSTED}")
        return Storage(self.precision, known[name], self.quantization.double_quant)

    @property
    def learnt_plain_text(self) -> bool:
        return self.summary["data"]["format"] == "text"

    @property
    def base_name(self) -> str:
        """Without the folders of this machine."""
        name = self.record["run"]["base_model"]
        return name if self.record["run"]["base_revision"] else last_name(name)

    @property
    def template_options(self) -> dict[str, Any]:
        return self.record["run"].get("template_options", {})

    @property
    def stop_token_ids(self) -> list[int]:
        """The one that it was taught comes first."""
        with reading_result(self.result):
            stops = json.loads((self.result / "generation_config.json").read_bytes())["eos_token_id"]
        return stops if isinstance(stops, list) else [stops]

    def tokens(self) -> AddedTokens:
        """Its tokenizer, and what it added to the base model's."""
        from transformers import AutoTokenizer

        trusted = self.model.trust_remote_code
        with reading_result(self.result), reading_model(str(self.result), None, has_own_code=trusted):
            (self.result / "tokenizer_config.json").stat()  # without its files, transformers makes an empty tokenizer
            tokenizer = AutoTokenizer.from_pretrained(self.result, trust_remote_code=trusted)
        return AddedTokens(tokenizer, self.record["run"].get("added_token_ids", ()), self.stop_token_ids[0])

    @functools.cached_property
    def tuned_model(self) -> BaseModel:
        if not self.adapter.enabled:
            return self._resolved(self._named(str(self.result), None))
        with reading_result(self.result):
            (self.result / "adapter_model.safetensors").stat()  # or PEFT would look for it on the hub
        return self._resolved(self._base_weights(), self.result)

    @property
    def earlier_stage(self) -> Path | None:
        """The folder of the run that this one continued, if there is one. It may be gone."""
        run = self.record["run"]
        if "+" in run["result"]["model"]:
            named = where_now(self.folder, Path(run["started_in"], self.model.name))
            return named.parent if named.name == MODEL else named
        base = where_now(self.folder, Path(run["base_model"]))
        return base.parent if not run["base_revision"] and (base.name == MODEL or is_run_folder(base.parent)) else None

    def starting_model(self, *, with_weights: bool = True) -> BaseModel:
        """The model before the first step, which for DPO after SFT has the earlier run's adapter."""
        digest = self.record["run"]["result"]["model"].partition("+")[2]
        if not digest:
            return self._resolved(self._base_weights(fetches=with_weights))
        named = Path(self.record["run"]["started_in"], self.model.name)
        named = named.parent if named.name == MODEL else named
        for folder in filter(None, (self.moved_base, named, self.folder.parent / named.name)):
            for adapter in (folder, folder / MODEL):
                if adapter.is_dir() and folder_digest(adapter) == digest:
                    return self._resolved(self._base_weights(fetches=with_weights), adapter)
        raise UserError(
            f"{self.folder} began from the run in {named}, which has {'changed' if named.exists() else 'gone'}. "
            "If it is elsewhere now, add base=DIR."
        )

    def _resolved(self, model: ModelConfig, adapter: Path | None = None) -> BaseModel:
        """transformers would load an adapter that lay beside the weights, and a kernel that their config named."""
        resolved = resolve_with_adapter(model, adapter)
        if (stray := files_of(resolved) / "adapter_config.json").exists():
            raise UserError(f"{stray} lies beside a whole model, and is no part of the run. Move it away.")
        config = (files_of(resolved) / "config.json").read_text(encoding="utf-8")
        if _NAMES_A_KERNEL.search(json.dumps(json.loads(config))) and not self.allows_code:
            raise UserError(f"the config of {model.name} names a kernel, which is code. {_IF_TRUSTED}")
        return resolved

    def _base_weights(self, *, fetches: bool = True) -> ModelConfig:
        name, revision, digest = (self.record["run"][f"base_{key}"] for key in ("model", "revision", "digest"))
        moved = self.moved_base and (self.moved_base / MODEL if is_run_folder(self.moved_base) else self.moved_base)
        moved = moved if moved and not (moved / "adapter_config.json").exists() else None
        if revision and moved:
            raise UserError(f"{self.folder} began from {name} on the hub, at commit {revision}. Leave base= out.")
        if revision and fetches:
            fetch_weights(name, revision)
        if revision:
            return self._named(name, revision)
        folder = moved or where_now(self.folder, Path(name))
        if not folder.is_dir():
            raise UserError(f"{self.folder} needs its base model, which was in {name}. If it has moved, add base=DIR.")
        if folder_digest(folder) != digest:
            raise UserError(
                f"the weights in {folder} are not those that {self.folder} began from: they have changed. "
                "Put the original ones back, or name their folder with base=DIR."
            )
        return self._named(str(folder), None)

    def _named(self, name: str, revision: str | None) -> ModelConfig:
        return self.model.model_copy(update={"name": name, "revision": revision})


def open_run(options: Mapping[str, str]) -> FinishedRun:
    """Needs neither torch nor the base model."""
    folder, moved = _find(options["run"]), Path(expand_home(options["base"])) if options["base"] else None
    if moved and not moved.is_dir():
        raise UserError(f"base={moved} is not a folder. Name the one that holds the model which the run began from.")
    with reading_record(folder):
        run = _read(folder, moved, allows_code=options["allow_code"] == "true")
    if run.model.trust_remote_code and not run.allows_code:
        raise UserError(f"the model of {folder} runs code of its own. {_IF_TRUSTED}")
    strays = (file for file in run.result.rglob("*") if not file.resolve().is_relative_to(run.result.resolve()))
    if not run.allows_code and (link := next(strays, None)):  # what it leads to could end up in an export
        raise UserError(f"{link} is a link to {link.resolve()}. {_IF_TRUSTED}")
    return run


def last_name(path: str) -> str:
    return Path(path).parent.name if Path(path).name == MODEL else Path(path).name


def files_of(model: BaseModel) -> Path:
    """The folder that has its weights."""
    config = fetch(model.name, "config.json", model.revision) if model.revision else None
    return config.parent if config else Path(model.name)


def adapter_config(folder: Path) -> LoraConfig:
    from peft import LoraConfig

    with reading_result(folder):
        config = LoraConfig.from_pretrained(str(folder.resolve()))
    config.task_type = "CAUSAL_LM"  # which plain PEFT lets one leave out
    config.megatron_config = None  # with one, PEFT would import a module that the folder names
    return config


@contextmanager
def reading_result(folder: Path | str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"{folder} is damaged ({first_line(error)}). Restore it from a copy.") from error


def _find(named: str) -> Path:
    folder = Path(expand_home(named))
    if not named:
        raise UserError("name the run's folder, as in run=runs/sft-... Training prints it.")
    if not folder.exists():
        raise UserError(missing_path("run", str(folder)))
    if is_run_folder(folder):
        return folder
    if folder.name == MODEL and is_run_folder(folder.parent):
        return folder.parent
    fix = f"That is the one with {CONFIG} and {MODEL}/."
    if (folder / "config.json").is_file():
        fix = "It is a model's, such as an export. Name the run that it came from."
    elif folder.is_dir() and (inside := sorted(filter(is_run_folder, folder.iterdir()))):
        fix = f"Name one of the runs in it, such as {inside[0]}. A sweep's report ranks them."
    raise UserError(f"run={named} is not a run's folder. {fix}")


def _read(folder: Path, moved: Path | None, *, allows_code: bool) -> FinishedRun:
    record, summary = read_record(folder), finished_summary(folder)
    run = record["run"]
    if run["recipe"] not in RECIPES and "recipe_file" not in run:
        raise ValueError(f"its recipe is {run['recipe']}")
    if summary is None:
        command = command_line(run.get("recipe_file", run["recipe"]), f"resume={folder}")
        raise UserError(
            f"the run in {folder} has no model yet. Wait for it, or if it has stopped, finish it:\n{command}"
        )
    TypeAdapter(list[str]).validate_python([run["base_model"], run["base_digest"], run["result"]["model"]])
    find_paths(record, Path(run["started_in"]))
    return FinishedRun(
        folder=folder,
        result=folder / MODEL,
        record=record,
        summary=summary,
        model=ModelConfig.model_validate(_defaults().model.model_dump() | record["model"]),
        dataset=DatasetConfig.model_validate(_defaults().dataset.model_dump() | record["dataset"]),
        adapter=AdapterConfig.model_validate(record["adapter"]),
        precision=TypeAdapter(Precision).validate_python(record["precision"]),
        quantization=QuantizationConfig.model_validate(record["quantization"]),
        plugins=tuple(name for name, entry in record["plugins"].items() if entry and not is_built_in(entry)),
        allows_code=allows_code,
        moved_base=moved,
    )


@functools.cache
def _defaults() -> Config:
    """For the keys that an older release did not record."""
    return compose(DEFAULT_RECIPE, names_data=True)
