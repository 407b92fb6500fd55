"""A finished run, or any run at one of its checkpoints, for the commands that use its model. No code in it runs."""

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
from recipes.core.config import AdapterConfig, DatasetConfig, ModelConfig, Precision, QuantizationConfig
from recipes.core.errors import UserError, first_line
from recipes.core.quantizer import Quantizer
from recipes.core.run import BaseModel, Recipe
from recipes.images.vision import Vision
from recipes.models.base_model import UntrustedKernel, folder_digest
from recipes.models.hub import fetch_weights, folder_of_model, reading_model
from recipes.models.peft_folder import find_peft_folder
from recipes.models.storage import Storage
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.earlier_run import resolve_with_adapter
from recipes.run_folder.folder import MODEL, is_run_folder, short_name
from recipes.run_folder.migrate import generation_config_file
from recipes.run_folder.paths import where_now
from recipes.run_folder.schema import RunRecord, Summary

if TYPE_CHECKING:
    from peft import LoraConfig

IF_TRUSTED = "If you trust where the folder came from, add allow_code=true."


@dataclass(frozen=True)
class FinishedRun:
    """A run that `open_run` has opened: its record and summary, and the way to its models and its tokenizer."""

    folder: Path
    model_folder: Path  # its model/, or the checkpoint that was asked for
    record: RunRecord
    summary: Summary
    model: ModelConfig
    dataset: DatasetConfig
    adapter: AdapterConfig
    precision: Precision
    quantization: QuantizationConfig
    plugins: tuple[str, ...]  # the names of those that are not built in, and so are not run
    allows_code: bool
    moved_base: Path | None  # where the user says that the base model or the earlier run is now
    step: int | None = field(default=None, kw_only=True)  # of `model_folder`, if that is a checkpoint

    @property
    def recipe(self) -> str:
        return self.record.run.recipe

    def trained_by(self, named: str = "") -> Recipe:
        """Return the run's recipe. `named` is the command's `recipe=` option, if it has one.

        A user's recipe is code, so the file that the folder names is imported only with `allow_code=true`.
        """
        recipe_file = self.record.run.recipe_file
        if recipe_file and not named and not self.allows_code:
            raise UserError(f"{self.folder} was trained by {recipe_file}. Name that with recipe=FILE. {IF_TRUSTED}")

        recipe = find_recipe(named or self.record.run.recipe_command)
        if recipe.name != self.recipe:
            raise UserError(f"{self.folder} was trained by {self.recipe}, not {recipe.name}. Name its recipe=FILE.")
        return recipe

    @functools.cached_property
    def storage(self) -> Storage:
        """How the base model's weights were held in training: their precision and their quantization."""
        name = self.quantization.name
        if name == Quantizer.name:
            return Storage(self.precision, Quantizer())

        quantizers = provided(Quantizer)
        if name not in quantizers and self.allows_code:
            classes = [plugin_class(f"plugins.{key}", entry) for key, entry in self.record.own_plugins.items()]
            quantizers = provided(Quantizer, classes)
        if name not in quantizers:
            raise UserError(f"{self.folder} needs the plugin that provides quantization={name}. {IF_TRUSTED}")

        quantizer = replace(quantizers[name], covers_experts=self.summary.quantized_experts)
        return Storage(self.precision, quantizer, self.quantization.double_quant)

    @property
    def learnt_format(self) -> str:
        """The name of the format of the rows that the run was trained on, or "" if that is not known."""
        return self.summary.data.format if self.summary.data else ""

    @property
    def learnt_plain_text(self) -> bool:
        return self.learnt_format == "text"

    @property
    def learnt_images(self) -> bool:
        return self.record.run.has_images

    @functools.cached_property
    def vision(self) -> Vision:
        """What turns images into this model's inputs, scaled as they were in training."""
        return Vision(
            self.tuned_model, self.tokens().tokenizer, self.dataset.max_pixels, trusted=self.model.trust_remote_code
        )

    @property
    def holds_rows_out(self) -> bool:
        return self.summary.held_out_rows > 0

    @property
    def weights_digest(self) -> str:
        """A digest that tells the run's weights from any others."""
        return folder_digest(self.model_folder)

    @property
    def base_name(self) -> str:
        """The base model's hub id, or the last name of its folder, which gives away no path of this machine."""
        run = self.record.run
        return run.base_model if run.base_revision else short_name(run.base_model)

    @property
    def template_options(self) -> dict[str, Any]:
        return self.record.run.template_options

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end a reply. The one that the run was trained to write comes first."""
        with reading_saved_files(self.model_folder):
            stops = self.generation_config["eos_token_id"]
        if isinstance(stops, list):
            return stops
        return [stops]

    @property
    def generation_config(self) -> dict[str, Any]:
        """The content of the model's generation_config.json."""
        with reading_saved_files(self.model_folder):
            return json.loads(generation_config_file(self.model_folder, self.folder / MODEL).read_bytes())

    @property
    def exports_to(self) -> Path:
        """The folder in which an export goes unless the command names another."""
        return self.folder

    def tokens(self) -> AddedTokens:
        """Load the run's tokenizer, and return it with the tokens that the run added to the base model's."""
        tokenizer = saved_tokenizer(self.model_folder, self.model.trust_remote_code)
        return AddedTokens(tokenizer, self.record.run.added_token_ids, self.stop_token_ids[0])

    @functools.cached_property
    def tuned_model(self) -> BaseModel:
        """The model after training: the run's own weights, or the base model with the run's adapter."""
        if not self.adapter.enabled:
            return self._resolve(self._model_config(str(self.model_folder), None))
        with reading_saved_files(self.model_folder):
            (self.model_folder / "adapter_model.safetensors").stat()  # or PEFT would look for it on the hub
        return self._resolve(self._find_base(), self.model_folder)

    @property
    def earlier_stage(self) -> Path | None:
        """The folder of the run that this one continued, if there is one. That folder may be gone."""
        run = self.record.run
        if self.record.starting_adapter_digest:
            return _without_model_part(where_now(self.folder, Path(run.started_in, self.model.name)))
        if run.base_revision:
            return None

        base = where_now(self.folder, Path(run.base_model))
        if base.name == MODEL or is_run_folder(base.parent):
            return base.parent
        return None

    def starting_model(self, *, with_weights: bool = True) -> BaseModel:
        """Return the model as it was before the first step. For DPO after SFT, that has the earlier run's adapter.

        Without `with_weights`, a hub model's weights are not downloaded.
        """
        adapter = self._find_starting_adapter()
        return self._resolve(self._find_base(downloads=with_weights), adapter)

    def _find_starting_adapter(self) -> Path | None:
        """Return the folder of the adapter that this run continued, if it continued one. Its digest must match."""
        digest = self.record.starting_adapter_digest
        if digest is None:
            return None

        earlier = _without_model_part(Path(self.record.run.started_in, self.model.name))
        on_hub = None
        if self.model.revision:
            on_hub = find_peft_folder(self.model.name, self.model.revision)
        beside_this_run = self.folder.parent / earlier.name

        for folder in (self.moved_base, on_hub, earlier, beside_this_run):
            if folder is None:
                continue
            for adapter in (folder, folder / MODEL):
                if adapter.is_dir() and folder_digest(adapter) == digest:
                    return adapter

        fate = "changed" if earlier.exists() else "gone"
        raise UserError(
            f"{self.folder} began from the run in {earlier}, which has {fate}. If it is elsewhere now, add base=DIR."
        )

    def _resolve(self, model: ModelConfig, adapter: Path | None = None) -> BaseModel:
        """Resolve a model, and refuse what transformers would load unasked: a kernel, or an adapter beside it."""
        try:
            resolved = resolve_with_adapter(model, adapter, allows_kernel=self.allows_code)
        except UntrustedKernel:
            raise UserError(f"the config of {model.name} names a kernel, which is code. {IF_TRUSTED}") from None

        stray_adapter = folder_of_model(resolved) / "adapter_config.json"
        if stray_adapter.exists():
            raise UserError(f"{stray_adapter} lies beside a whole model, and is no part of the run. Move it away.")
        return resolved

    def _find_base(self, *, downloads: bool = True) -> ModelConfig:
        """Return the settings that name the run's base model where it is now. A local one's digest must match."""
        run = self.record.run
        name = run.base_model
        moved = self._moved_base_weights()
        if run.base_revision:
            if moved:
                raise UserError(
                    f"{self.folder} began from {name} on the hub, at commit {run.base_revision}. Leave base= out."
                )
            if downloads:
                fetch_weights(name, run.base_revision)
            return self._model_config(name, run.base_revision)

        folder = moved or where_now(self.folder, Path(name))
        if not folder.is_dir():
            raise UserError(f"{self.folder} needs its base model, which was in {name}. If it has moved, add base=DIR.")
        if folder_digest(folder) != run.base_digest:
            raise UserError(
                f"the weights in {folder} are not those that {self.folder} began from: they have changed. "
                "Put the original ones back, or name their folder with base=DIR."
            )
        return self._model_config(str(folder), None)

    def _moved_base_weights(self) -> Path | None:
        """Return the folder of the whole model that `base=` names. Return None if it names an adapter, or nothing."""
        folder = self.moved_base
        if folder is None:
            return None
        if is_run_folder(folder):
            folder = folder / MODEL
        if (folder / "adapter_config.json").exists():
            return None
        return folder

    def _model_config(self, name: str, revision: str | None) -> ModelConfig:
        """Return the run's `model.*` settings with another model's name and revision."""
        return self.model.model_copy(update={"name": name, "revision": revision})


def _without_model_part(path: Path) -> Path:
    """Return RUN for the path RUN/model, and any other path as it is."""
    if path.name == MODEL:
        return path.parent
    return path


def saved_tokenizer(folder: Path, trusted: bool) -> Any:
    """Load the tokenizer in a model's folder. Code of its own runs only if it is `trusted`."""
    from transformers import AutoTokenizer

    with reading_saved_files(folder), reading_model(str(folder), None, has_own_code=trusted):
        (folder / "tokenizer_config.json").stat()  # without its files, transformers makes an empty tokenizer
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


def adapter_config(folder: Path) -> LoraConfig:
    """Read the PEFT config of a saved adapter, and make it safe to load on a causal language model."""
    from peft import LoraConfig

    with reading_saved_files(folder):
        config = LoraConfig.from_pretrained(str(folder.resolve()))
    config.task_type = "CAUSAL_LM"  # which plain PEFT lets one leave out
    config.megatron_config = None  # with one, PEFT would import a module that the folder names
    return config


@contextmanager
def reading_saved_files(folder: Path | str) -> Iterator[None]:
    """Turn the errors of reading a run's damaged or missing files inside this block into a message for the user."""
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"{folder} is damaged ({first_line(error)}). Restore it from a copy.") from error
