"""A finished run, or any at one of its checkpoints, for the commands that use its model. No code in it runs."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.config.plugins import plugin_class, provided
from recipes.config.recipes import find_recipe
from recipes.core.config import (
    AdapterConfig,
    DatasetConfig,
    ModelConfig,
    Precision,
    QuantizationConfig,
)
from recipes.core.errors import UserError, first_line
from recipes.core.quantizer import Quantizer
from recipes.core.run import BaseModel, Recipe, Summary
from recipes.images.vision import Vision
from recipes.models.base_model import KernelNamed, folder_digest
from recipes.models.hub import fetch_weights, files_of, reading_model
from recipes.models.peft_folder import find_peft_folder
from recipes.models.storage import Storage
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.earlier_run import resolve_with_adapter
from recipes.run_folder.folder import MODEL, is_run_folder
from recipes.run_folder.paths import where_now

if TYPE_CHECKING:
    from peft import LoraConfig

IF_TRUSTED = "If you trust where the folder came from, add allow_code=true."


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
    step: int | None = field(default=None, kw_only=True)  # of `result`, if that is a checkpoint

    @property
    def recipe(self) -> str:
        return self.record["run"]["recipe"]

    def trained_by(self, named: str = "") -> Recipe:
        """A user's recipe is code, so the one that the folder names is imported only with consent."""
        if (file := self.record["run"].get("recipe_file")) and not (named or self.allows_code):
            raise UserError(f"{self.folder} was trained by {file}. Name that with recipe=FILE. {IF_TRUSTED}")
        if (recipe := find_recipe(named or str(file or self.recipe))).name != self.recipe:
            raise UserError(f"{self.folder} was trained by {self.recipe}, not {recipe.name}. Name its recipe=FILE.")
        return recipe

    @functools.cached_property
    def storage(self) -> Storage:
        name, entries = self.quantization.name, self.record.get("plugins", {})
        if name == Quantizer.name:
            return Storage(self.precision, Quantizer())
        if name not in (known := provided(Quantizer)) and self.allows_code:
            known = provided(Quantizer, [plugin_class(f"plugins.{key}", entries[key]) for key in self.plugins])
        if name not in known:
            raise UserError(f"{self.folder} needs the plugin that provides quantization={name}. {IF_TRUSTED}")
        quantizer = replace(known[name], covers_experts=bool(self.summary.get("quantized_experts")))
        return Storage(self.precision, quantizer, self.quantization.double_quant)

    @property
    def learnt_plain_text(self) -> bool:
        return self.learnt_format == "text"

    @property
    def learnt_images(self) -> bool:
        return bool(self.record["run"].get("has_images"))

    @functools.cached_property
    def vision(self) -> Vision:
        return Vision(
            self.tuned_model, self.tokens().tokenizer, self.dataset.max_pixels, trusted=self.model.trust_remote_code
        )

    @property
    def learnt_format(self) -> str:
        return self.summary.get("data", {}).get("format", "")

    @property
    def holds_rows_out(self) -> bool:
        return bool(self.summary.get("data", {}).get("held_out_rows"))

    @property
    def identity(self) -> str:
        """Tells its weights from any others."""
        return folder_digest(self.result)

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
            stops = self.generation_config["eos_token_id"]
        return stops if isinstance(stops, list) else [stops]

    @property
    def generation_config(self) -> dict[str, Any]:
        """The checkpoints of earlier releases lack it, but it is the same throughout a run."""
        own, of_run = (folder / "generation_config.json" for folder in (self.result, self.folder / MODEL))
        with reading_result(self.result):
            return json.loads((own if own.exists() else of_run).read_bytes())

    @property
    def exports_to(self) -> Path:
        return self.folder

    def tokens(self) -> AddedTokens:
        """Its tokenizer, and what it added to the base model's."""
        tokenizer = saved_tokenizer(self.result, self.model.trust_remote_code)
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
        on_hub = find_peft_folder(self.model.name, self.model.revision) if self.model.revision else None
        for folder in filter(None, (self.moved_base, on_hub, named, self.folder.parent / named.name)):
            for adapter in (folder, folder / MODEL):
                if adapter.is_dir() and folder_digest(adapter) == digest:
                    return self._resolved(self._base_weights(fetches=with_weights), adapter)
        raise UserError(
            f"{self.folder} began from the run in {named}, which has {'changed' if named.exists() else 'gone'}. "
            "If it is elsewhere now, add base=DIR."
        )

    def _resolved(self, model: ModelConfig, adapter: Path | None = None) -> BaseModel:
        """transformers would load an adapter that lay beside the weights, and a kernel that their config named."""
        try:
            resolved = resolve_with_adapter(model, adapter, allows_kernel=self.allows_code)
        except KernelNamed:
            raise UserError(f"the config of {model.name} names a kernel, which is code. {IF_TRUSTED}") from None
        if (stray := files_of(resolved) / "adapter_config.json").exists():
            raise UserError(f"{stray} lies beside a whole model, and is no part of the run. Move it away.")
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


def saved_tokenizer(folder: Path, trusted: bool) -> Any:
    from transformers import AutoTokenizer

    with reading_result(folder), reading_model(str(folder), None, has_own_code=trusted):
        (folder / "tokenizer_config.json").stat()  # without its files, transformers makes an empty tokenizer
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


def last_name(path: str) -> str:
    return Path(path).parent.name if Path(path).name == MODEL else Path(path).name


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
