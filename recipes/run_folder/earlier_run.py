"""`model.name=<a run's or an adapter's folder>`: start from that result, and inherit the settings that made it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipes.core.config import AdapterConfig, Config, DatasetConfig, ModelConfig
from recipes.core.errors import UserError
from recipes.core.run import BaseModel
from recipes.models.base_model import folder_digest, resolve_model
from recipes.models.peft_folder import embedding_rows, find_peft_folder, read_peft_folder
from recipes.run_folder.failure import refuse_if_failed
from recipes.run_folder.folder import MODEL, is_checkpoint_folder, is_run_folder, read_record, reading_record
from recipes.run_folder.paths import following_runs_set_aside, where_now
from recipes.run_folder.schema import RunRecord


@dataclass(frozen=True)
class Start:
    """What a run starts from: its config with the settings that it inherits, and its first weights."""

    config: Config
    base: ModelConfig  # names the base weights
    adapter: Path | None = None  # the adapter to continue
    earlier: Path | None = None  # the folder of the run whose result the model is
    learnt_images: bool = False  # in that run, or in one before it
    has_released_defaults: bool = False  # the config is as release 0.1.0 made it, so today's rules choose nothing
    left_out_prompts: tuple[int, ...] = ()  # digests. Their rows are neither trained on nor held out

    def resolve(self) -> BaseModel:
        """Look up the base model, and return it with the adapter to continue."""
        return resolve_with_adapter(self.base, self.adapter)


def resolve_with_adapter(base: ModelConfig, adapter: Path | None, *, allows_kernel: bool = False) -> BaseModel:
    """Resolve a base model, and add what its adapter, if it has one, changed about the vocabulary.

    Added tokens come from the record of the adapter's run, since an adapter that trains whole layers lists none.
    """
    model = resolve_model(base, adapter, allows_kernel=allows_kernel)
    if not adapter:
        return model

    run_folder = adapter.parent
    if is_checkpoint_folder(adapter):
        run_folder = adapter.parent.parent
    if is_run_folder(run_folder):
        with reading_record(run_folder):
            added_token_ids = read_record(run_folder).run.added_token_ids
        if added_token_ids:
            return replace(model, adapter_token_ids=tuple(added_token_ids))

    rows = embedding_rows(adapter)
    if rows in (None, model.vocabulary_size):
        return model
    return replace(model, resized_to=rows, vocabulary_size=rows)


def find_start(config: Config) -> Start:
    """Work out what `model.name` is: a model, a run, a checkpoint of a run, or an adapter that plain PEFT saved."""
    if config.resume and "model.name" not in config.given:
        config = _with_moved_model(config, Path(config.resume))

    path = Path(config.model.name).resolve()
    if path.is_dir() and is_checkpoint_folder(path):
        return _start_from_run(config, path.parent.parent, weights=path)

    folder = path
    if path.name == MODEL and is_run_folder(path.parent):
        folder = path.parent
    if is_run_folder(folder):
        if not (folder / MODEL).is_dir():
            raise UserError(
                f"the run in {config.model.name} has not finished, so it has no model yet. Finish it first."
            )
        return _start_from_run(config, folder, weights=folder / MODEL)

    is_preset = (config.model.shape or {}).get("name") == config.model.name
    if not is_preset:
        peft_folder = find_peft_folder(config.model.name, config.model.revision)
        if peft_folder:
            return _start_from_peft_folder(config, peft_folder)
    if is_run_folder(path.parent):  # the model is that run's export
        return Start(config, config.model, earlier=path.parent)
    return Start(config, config.model)


def _with_moved_model(config: Config, run_folder: Path) -> Config:
    """Return the config of a resumed run with the new place of its starting model, if that was a folder and has moved.

    A folder's name may have the form of a hub id, so only the record tells that a name which is gone was a folder.
    """
    with reading_record(run_folder):
        record = read_record(run_folder)
    path = Path(config.model.name)
    began_from_hub = record.run.base_revision and not record.starting_adapter_digest
    if path.exists() or config.model.revision or began_from_hub:
        return config

    moved = where_now(run_folder, path)
    if not moved.is_dir():
        raise UserError(
            f"{run_folder} began from the folder {Path(record.run.started_in, path)}, which is gone. "
            "If it has moved, add model.name=DIR."
        )
    return config.with_values({"model.name": str(moved)})


def _start_from_peft_folder(config: Config, folder: Path) -> Start:
    """Return the start of a run that continues an adapter which plain PEFT saved."""
    adapter, base = read_peft_folder(folder, config.model)
    values: dict[str, Any] = {"adapter": _adapter_to_continue(config, adapter)}
    if not Path(config.model.name).is_dir():  # in the hub's cache, a folder is named after its commit
        values["model.revision"] = folder.name
    return Start(config.with_values(values), base, folder)


def _start_from_run(config: Config, folder: Path, weights: Path) -> Start:
    """Return the start of a run that goes on from `weights`, which are the model or a checkpoint of an earlier run.

    The earlier run's record is read as plain data: nothing in it is resolved, imported or trusted.
    """
    with reading_record(folder):
        record = following_runs_set_aside(read_record(folder))
        if not (config.force or config.resume):
            refuse_if_failed(folder, "continued")
        if "megatron_config" in record.adapter.passed_on:
            raise ValueError("its adapter would have PEFT import a module")

        inherited: dict[str, Any] = {}
        if not config.resume:
            inherited["dataset"] = _inherited_dataset(config, record)
        if config.quantization.name == "auto":
            inherited["quantization"] = record.quantization

        if record.adapter.enabled:
            inherited["adapter"] = _adapter_to_continue(config, record.adapter)
            base = _base_of_adapter(config, record, folder)
            adapter = weights
        else:
            if not _chosen_adapter_settings(config):
                inherited["adapter"] = record.adapter
            base = config.model.model_copy(update={"name": str(weights), "revision": None})
            adapter = None

    return Start(config.with_values(inherited), base, adapter, earlier=folder, learnt_images=record.run.has_images)


def _inherited_dataset(config: Config, earlier: RunRecord) -> DatasetConfig:
    """Return the `dataset.*` settings, with the earlier run's system prompt and image size unless they are set."""
    settings = config.dataset.model_dump()
    if config.dataset.system_prompt is None and "dataset.system_prompt" not in config.given:
        settings["system_prompt"] = earlier.system_prompt
    if config.dataset.max_pixels == "auto" and "dataset.max_pixels" not in config.given:
        settings["max_pixels"] = earlier.max_pixels
    return DatasetConfig.model_validate(settings)


def _base_of_adapter(config: Config, earlier: RunRecord, run_folder: Path) -> ModelConfig:
    """Return `model.*` settings that name the base model of an earlier run's adapter. A local one must be unchanged."""
    name = earlier.run.base_model
    if Path(name).is_absolute():
        found = where_now(run_folder, Path(name))
        if not found.is_dir():
            raise UserError(
                f"the adapter of {config.model.name} belongs to {Path(name)}, which is gone. Put it back there, or "
                "merge that run with recipes.export, which takes base=DIR, and name the result."
            )
        if folder_digest(found) != earlier.run.base_digest:
            raise UserError(
                f"the weights in {found} have changed since {config.model.name} was trained. Put them back."
            )
        name = str(found)
    return ModelConfig.model_validate(config.model.model_dump() | {"name": name, "revision": earlier.run.base_revision})


def _adapter_to_continue(config: Config, earlier: AdapterConfig) -> AdapterConfig:
    """Return the settings of an adapter that is continued. The user may change its dropout, and nothing else."""
    chosen = _chosen_adapter_settings(config)
    existing = earlier.model_dump() | {"vision": earlier.vision}

    conflicts = []
    for name, value in chosen.items():
        if name == "dropout":
            continue
        existing_value = existing[name] if name in existing else _peft_default(name)
        if not _is_same_value(value, existing_value):
            key = "adapter" if name == "name" else f"adapter.{name}"
            conflicts.append(f"{key}={value}")
    if conflicts:
        raise UserError(
            f"{' '.join(conflicts)} differs from the {earlier.name} adapter of {config.model.name}, which this run "
            "continues. Leave it out, or merge that adapter, as recipes.export does, and name the result."
        )
    return earlier.model_copy(update={"dropout": chosen.get("dropout", earlier.dropout)})


def _chosen_adapter_settings(config: Config) -> dict[str, Any]:
    """Return the adapter settings that the user chose, in the command or in a file. For a resumed run, return all."""
    settings = config.adapter.model_dump()
    if config.resume:
        return settings

    given = {key.removeprefix("adapter.") for key in config.given if key.startswith("adapter.")}
    if "adapter" in config.given:
        given.add("name")
    defaults = AdapterConfig(name="lora").model_dump()
    return {name: value for name, value in settings.items() if name in given or value != defaults.get(name)}


def _peft_default(name: str) -> Any:
    """Return the default of a field of PEFT's `LoraConfig`, or None if there is no such field."""
    from peft import LoraConfig

    return getattr(LoraConfig(), name, None)


def _is_same_value(one: Any, other: Any) -> bool:
    """Return whether two settings are equal. The order of a list does not count."""
    if isinstance(one, list) and isinstance(other, list):
        return sorted(one) == sorted(other)
    return one == other
