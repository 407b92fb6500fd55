"""What a run of an earlier release did where today's defaults do something else."""

from __future__ import annotations

from typing import Any

from recipes.core.config import Config

# A record has this as `run.defaults_version`. It is raised whenever a default changes what a run computes.
DEFAULTS_VERSION = 2
# The keys that release 0.1.0 lacked or defaulted otherwise, each with the value that does what it did.
_RELEASED_DEFAULTS = {
    "final_weights": "last",
    "model.train_end_token": False,
    "dataset.long_replies": "cut",
    "dataset.eval_overlap": "keep",
    "dataset.ignore_columns": "all",
}
_RELEASED_GRPO_DEFAULTS = {"train.mask_truncated_completions": False}


def migrate_record(record: dict[str, Any]) -> None:
    """Add the keys that an earlier release did not record, with the values that say what it did."""
    record["run"].setdefault("defaults_version", 1)
    record.setdefault("dataset", {}).setdefault("images", "ignore")  # the first runs passed images over
    if has_earlier_defaults(record) and _is_a_glob(record["dataset"].get("path")):
        record["dataset"]["split"] = "all"
    for key, value in _released_defaults(record.get("train", {})).items():
        section, _, name = key.rpartition(".")
        if section:
            record.setdefault(section, {}).setdefault(name, value)
        else:
            record.setdefault(name, value)


def has_earlier_defaults(record: dict[str, Any]) -> bool:
    """Whether the run of this migrated record began under other defaults than today's."""
    return record["run"]["defaults_version"] < DEFAULTS_VERSION


def with_released_defaults(config: Config) -> Config:
    """The config that release 0.1.0 made of the same command."""
    if _is_a_glob(config.dataset.path):
        config = config.model_copy(update={"dataset": config.dataset.model_copy(update={"split": "all"})})
    for key, value in _released_defaults(config.trainer_settings).items():
        if key in config.given:
            continue
        section, _, name = key.rpartition(".")
        if section:
            config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
        else:
            config = config.model_copy(update={name: value})
    return config


def _released_defaults(train: dict[str, Any]) -> dict[str, Any]:
    if "num_generations" in train:
        return _RELEASED_DEFAULTS | _RELEASED_GRPO_DEFAULTS
    return _RELEASED_DEFAULTS


def _is_a_glob(path: str | None) -> bool:
    """Release 0.1.0 read every file that one matched, whatever its split."""
    return not {"*", "?"}.isdisjoint(path or "")
