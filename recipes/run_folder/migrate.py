"""All that is known of the runs of earlier releases: what their files lack or name differently, and their defaults.

A stored run is brought up to today's form as it is read. Its files are not changed. An older folder may also lack
audit.json, curve.json and prompts.npz altogether. Their readers treat that as they do a file that was deleted.
"""

from __future__ import annotations

import functools
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.config import BATCH_SIZE, EPOCHS, RATE_OF_ADAPTER, RATE_OF_FULL, Config, DatasetConfig, ModelConfig
from recipes.core.run import PreparedData, Run
from recipes.run_folder.schema import RunRecord, Summary

# A record has this as `run.defaults_version`. Each release whose defaults compute another result raises it.
DEFAULTS_VERSION = 3
RELEASED_DEFAULTS_VERSION = 1  # that of release 0.1.0, which had no rules for `auto`

# The fields that were added to the `run` section, each with the value that is true of a run that lacks it.
_ADDED_RUN_FIELDS: dict[str, Any] = {
    "defaults_version": RELEASED_DEFAULTS_VERSION,
    "auto_settings": {},
    "added_token_ids": [],
    "template_options": {},
    "template_digest": None,
    "classes": [],
    "reply_schema": None,
    "system_prompt": None,
    "prompt_pieces": [],
    "longest_reply": 0,
    "has_thoughts": False,
}
# The same for summary.json.
_ADDED_SUMMARY_FIELDS: dict[str, Any] = {
    "drift": None,
    "verdict": None,
    "model_step": None,
    "model_chosen_by": None,
    "best_step": None,
    "fast_path": None,
    "quantized_experts": False,
}
_VERDICT_IF_UNSAID = {"kind": "unknown", "text": "Its verdict has no words.", "failed": False, "next": ""}
_MOVED_PLUGINS = {
    "plugins.fsdp.FsdpPlugin": "plugins.parallel.fsdp.FsdpPlugin",
    "plugins.zero.ZeroPlugin": "plugins.parallel.zero.ZeroPlugin",
    "plugins.split.SplitPlugin": "plugins.parallel.split.SplitPlugin",
}

# The keys that version 2 of the defaults lacked, each with the value that does what that version did.
_DEFAULTS_OF_VERSION_2: dict[str, Any] = {"dataset.stratify": False}
# The keys that release 0.1.0 lacked or defaulted otherwise, each with the value that does what that release did.
_RELEASED_DEFAULTS = _DEFAULTS_OF_VERSION_2 | {
    "final_weights": "last",
    "model.train_end_token": False,
    "dataset.long_replies": "cut",
    "dataset.eval_overlap": "keep",
    "dataset.ignore_columns": "all",
    "dataset.min_eval_rows": 0,
}
_RELEASED_GRPO_DEFAULTS = {"train.mask_truncated_completions": False}
# What that release had for the keys that are now `auto`: in every recipe, and then where a recipe differed.
_RELEASED_FOR_AUTO = {BATCH_SIZE: 16, RATE_OF_ADAPTER: 2e-4, RATE_OF_FULL: 1e-5}
_RELEASED_FOR_AUTO_BY_RECIPE: dict[str, dict[str, float]] = {
    "dpo": {RATE_OF_ADAPTER: 5e-6, RATE_OF_FULL: 5e-7},
    "kto": {RATE_OF_ADAPTER: 1e-5, RATE_OF_FULL: 1e-6},
    "grpo": {BATCH_SIZE: 8, RATE_OF_ADAPTER: 2e-5, RATE_OF_FULL: 1e-6},
}
_RELEASED_STEPS_FOR_LABELS = 100
_RELEASED_MOST_EPOCHS = 10


def migrated_record(stored: dict[str, Any]) -> RunRecord:
    """Return the record for the content of a config.yaml of any release. `stored` is changed in place."""
    migrate_config(stored)
    return RunRecord(stored)


@functools.cache
def default_config() -> Config:
    """Return today's default config, which stands in for the settings that a stored run or an adapter lacks."""
    return compose(DEFAULT_RECIPE, names_data=True)


def _add_missing_settings(stored: dict[str, Any]) -> None:
    """Give today's default to each `model.*` and `dataset.*` key that a record must have and lacks, in place.

    The name of the model and the path of the data are never made up.
    """
    for section, section_type in (("model", ModelConfig), ("dataset", DatasetConfig)):
        for name, field in section_type.model_fields.items():
            is_missing = section in stored and name not in stored[section]
            if is_missing and field.is_required() and name not in ("name", "path"):
                stored[section][name] = getattr(getattr(default_config(), section), name)


def migrate_config(stored: dict[str, Any]) -> None:
    """Bring the content of a config.yaml up to today's form, in place, with values that say what its release did."""
    run = stored["run"]
    dataset = stored.setdefault("dataset", {})
    if run.get("prompt_pieces") is None:  # release 0.1.0 recorded only the setting
        run["prompt_pieces"] = []
        run["unparsed_prompt"] = dataset.get("prompt")
    stored["run"] = _ADDED_RUN_FIELDS | run

    dataset.setdefault("images", "ignore")  # the first runs passed images over
    if stored["run"]["defaults_version"] == RELEASED_DEFAULTS_VERSION and _is_a_glob(dataset.get("path")):
        dataset["split"] = "all"
    for key, value in _released_defaults(stored.get("train", {})).items():
        section, _, name = key.rpartition(".")
        if section:
            stored.setdefault(section, {}).setdefault(name, value)
        else:
            stored.setdefault(name, value)

    _add_missing_settings(stored)
    _rename_moved_plugins(stored.get("plugins") or {})


def _rename_moved_plugins(plugins: dict[str, Any]) -> None:
    """Point each plugin entry that names a module which has moved at the module's present place."""
    for entry in plugins.values():
        if isinstance(entry, dict) and entry.get("_target_") in _MOVED_PLUGINS:
            entry["_target_"] = _MOVED_PLUGINS[entry["_target_"]]


def summary_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Summary`, not yet validated, for the content of a summary.json of any release."""
    fields = _ADDED_SUMMARY_FIELDS | stored | {"stored": stored}
    if isinstance(fields["verdict"], dict):
        fields["verdict"] = _VERDICT_IF_UNSAID | fields["verdict"]
    return fields


def migrated_summary(stored: dict[str, Any]) -> Summary:
    """Return the summary for the content of a summary.json of any release.

    A field that cannot be read counts as missing. So a finished or failed run stays so, whatever else was edited.
    """
    fields = summary_fields(stored)
    try:
        return Summary.model_validate(fields)
    except ValidationError as error:
        unreadable = {problem["loc"][0] for problem in error.errors()}
    readable = {name: value for name, value in fields.items() if name not in unreadable}
    return Summary.model_validate(_ADDED_SUMMARY_FIELDS | readable)


def checkpoint_has_earlier_model(seal: Path) -> bool:
    """Return whether a checkpoint is of a model as the first release loaded it, given the checkpoint's whole.json.

    That release kept all towers and put no experts in NF4. Later ones write `keeps_towers: false` for their own runs.
    """
    return json.loads(seal.read_bytes()).get("keeps_towers", True)


def with_earlier_model(run: Run) -> Run:
    """Return the run with its model loaded as the first release did, so that a checkpoint of that release fits it.

    The optimizer's state fits only the parameters that it was made for, and an adapter only the weights that it saw.
    """
    plan = replace(run.plan, quantizer=replace(run.plan.quantizer, covers_experts=False))
    return replace(run, model=replace(run.model, keeps_towers=True), plan=plan)


def generation_config_file(weights: Path, final_model: Path) -> Path:
    """Return the generation_config.json for a folder of weights.

    The checkpoints of earlier releases lack the file. It is the same throughout a run, so the final model's serves.
    """
    own = weights / "generation_config.json"
    if own.exists():
        return own
    return final_model / own.name


def numbered_origins(row_count: int) -> list[str]:
    """Return names for the held-out rows of an earlier release, which did not keep where in its data each row is."""
    return [f"held-out row {number}" for number in range(1, row_count + 1)]


def is_same_setting(one: Any, other: Any) -> bool:
    """Return whether two runs' values of a setting mean the same. None stands for a key that a run did not record.

    A key that an earlier release lacked was in effect at its default, which is `auto`, empty, false or zero.
    """
    if one == other:
        return True
    if one is not None and other is not None:
        return False
    recorded = other if one is None else one
    return not recorded or recorded == "auto"


def has_earlier_defaults(record: RunRecord) -> bool:
    """Return whether a run began under other default settings than today's."""
    return record.run.defaults_version < DEFAULTS_VERSION


def keys_left_to_the_rules(record: RunRecord) -> list[str]:
    """Return the `train.*` keys whose values today's rules chose for this run, and would choose again."""
    if record.run.defaults_version == RELEASED_DEFAULTS_VERSION:
        return []
    return list(record.run.auto_settings)


def with_defaults_of_version_2(config: Config) -> Config:
    """Return the config that version 2 of the defaults made of the same command."""
    return config.with_values({key: value for key, value in _DEFAULTS_OF_VERSION_2.items() if key not in config.given})


def with_released_defaults(config: Config) -> Config:
    """Return the config that release 0.1.0 made of the same command, but for the epochs, which depend on the rows."""
    released = dict(_released_defaults(config.trainer_settings))
    if config.recipe == "dpo" and config.trainer_settings.get("loss_type") == ["sigmoid", "sft"]:
        released["train.loss_type"] = ["sigmoid"]
    values = {key: value for key, value in released.items() if key not in config.given}

    for_auto = _RELEASED_FOR_AUTO | _RELEASED_FOR_AUTO_BY_RECIPE.get(config.recipe, {})
    for key, value in for_auto.items():
        if key in config.automatic:
            values[key] = value

    if _is_a_glob(config.dataset.path):
        values["dataset.split"] = "all"
    return config.with_values(values)


def with_released_epochs(config: Config, data: PreparedData) -> Config:
    """Return the config with release 0.1.0's epochs: enough for 100 steps for a table of labels, and otherwise one."""
    is_table = data.audit.format == "text_label" or config.dataset.completion
    if not (data.classes and is_table):
        return config
    if EPOCHS not in config.automatic or config.train.max_steps > 0:
        return config

    needed = math.ceil(_RELEASED_STEPS_FOR_LABELS / config.steps_per_epoch(len(data.train)))
    return config.with_values({EPOCHS: float(min(needed, _RELEASED_MOST_EPOCHS))})


def _released_defaults(train: dict[str, Any]) -> dict[str, Any]:
    """Return release 0.1.0's defaults for a run with these `train.*` settings. Only GRPO has `num_generations`."""
    if "num_generations" in train:
        return _RELEASED_DEFAULTS | _RELEASED_GRPO_DEFAULTS
    return _RELEASED_DEFAULTS


def _is_a_glob(path: str | None) -> bool:
    """Return whether a data path is a pattern. Release 0.1.0 read every file that one matched, whatever its split."""
    if not path:
        return False
    return "*" in path or "?" in path
