"""Translates the four ways in which TRL's and the alignment handbook's YAML files name their data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recipes.config.translation import Translation
from recipes.core.errors import UserError

DATA_KEYS = (
    # One dataset.
    "dataset_name",
    "dataset_config",
    "dataset_train_split",
    "dataset_test_split",
    # The handbook's mixer.
    "dataset_mixer",
    "dataset_configs",
    "dataset_splits",
    # A list of datasets, as TRL and as the handbook write it.
    "datasets",
    "dataset_mixture",
    "test_split_size",
)
_ROW_FIELDS = ("messages", "prompt", "completion", "chosen", "rejected", "text")
# As a dataset's `path`, these name the format of its `data_files`.
_FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")


class _Dataset(BaseModel):
    """One dataset of a mixture. The fields have TRL's names, and the aliases are the handbook's."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True)

    path: str = Field(alias="id")
    name: str | None = Field(None, alias="config")
    data_dir: str | None = None
    data_files: str | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = Field(None, alias="weight")

    def to_source(self) -> dict[str, Any]:
        """Return this dataset in our keys, as an entry of `dataset.mix`. Keys at their defaults are left out."""
        if self.fraction not in (None, 1):
            raise UserError(
                f"the share {self.fraction} of {self.path} cannot be honoured, as rows are not counted before they are "
                "read. Name the sources in dataset.mix, each with its max_rows."
            )
        if not self.data_files:
            path = self.path
        elif self.path in _FILE_FORMATS:
            path = self.data_files
        else:
            path = f"{self.path}/{self.data_files}"

        source: dict[str, Any] = {"path": path, "subset": self.name, "data_dir": self.data_dir}
        if self.split != "train":
            source["split"] = self.split
        if self.columns:
            source["columns"] = {name: name for name in self.columns if name in _ROW_FIELDS}
        return {key: value for key, value in source.items() if value}


class _Mixture(BaseModel):
    """The handbook's `dataset_mixture`. The three other ways of naming data are converted to it."""

    model_config = ConfigDict(extra="forbid")

    datasets: list[_Dataset] = Field(min_length=1)
    seed: int | None = None
    test_split_size: int | float | None = None


def translate_data(keys: Mapping[str, Any], translation: Translation, *, evaluates: bool) -> None:
    """Add our `dataset.*` settings for a file's `DATA_KEYS`. `evaluates` is whether the file asks for evaluation."""
    naming_keys = [key for key in ("dataset_mixture", "datasets", "dataset_mixer", "dataset_name") if key in keys]
    if len(naming_keys) > 1:
        raise UserError(f"both {naming_keys[0]} and {naming_keys[1]} name the rows. Take one out.")
    if not keys:
        return
    try:
        mixture = _to_mixture(keys)
        test_split = _test_split(keys)
    except ValidationError as error:
        raise UserError(_invalid_data_message(error, keys)) from None
    except (TypeError, AttributeError, ValueError):
        raise UserError(f"{', '.join(keys)} cannot be honoured: that is not the shape that TRL takes.") from None

    sources = [dataset.to_source() for dataset in mixture.datasets]
    settings: dict[str, Any]
    if len(sources) > 1:
        settings = {"dataset.mix": sources}
    else:
        settings = {f"dataset.{key}": value for key, value in sources[0].items()}
    if mixture.seed is not None:
        settings["dataset.seed"] = mixture.seed
    translation.add(", ".join(keys), settings)
    _translate_held_out(mixture, test_split, translation, evaluates=evaluates)


def _translate_held_out(
    mixture: _Mixture, test_split: str | None, translation: Translation, *, evaluates: bool
) -> None:
    """Add the setting that chooses the held-out rows: a count, a share, a test split, or no rows at all."""
    heading = "(held out)"
    size = mixture.test_split_size
    if size and isinstance(size, int):
        translation.add(heading, {"dataset.eval_rows": size})
    elif size:
        translation.add(heading, {"dataset.eval_fraction": size})
    elif not evaluates:
        translation.add(heading, {"dataset.eval_fraction": 0}, "the file evaluates nothing, so all rows are trained on")
    elif test_split and len(mixture.datasets) == 1:
        translation.add(heading, {"dataset.eval_split": test_split})
    else:
        translation.add(heading, {}, "a share of the training rows is held out, and no test split is read")


def _to_mixture(keys: Mapping[str, Any]) -> _Mixture:
    """Return the training data as a validated mixture, in whichever of the four ways the file names it."""
    if "dataset_mixture" in keys:
        return _Mixture.model_validate(keys["dataset_mixture"])
    if "dataset_mixer" in keys:
        datasets = _datasets_of_mixer(keys)
    elif "datasets" in keys:
        datasets = keys["datasets"]
    else:
        split = keys.get("dataset_train_split", "train")
        datasets = [{"path": keys.get("dataset_name"), "name": keys.get("dataset_config"), "split": split}]
    return _Mixture.model_validate({"datasets": datasets, "test_split_size": keys.get("test_split_size")})


def _datasets_of_mixer(keys: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return an entry for each training split of each dataset in the handbook's `dataset_mixer`."""
    fractions = keys["dataset_mixer"]
    subsets = keys.get("dataset_configs") or [None] * len(fractions)
    train_splits = [split for split in keys.get("dataset_splits", ["train"]) if "train" in split]
    datasets = []
    for (path, fraction), subset in zip(fractions.items(), subsets, strict=True):
        for split in train_splits:
            datasets.append({"path": path, "name": subset, "split": split, "fraction": fraction})
    return datasets


def _test_split(keys: Mapping[str, Any]) -> str | None:
    """Return the name of the split that the file evaluates on. A list of datasets has none."""
    if "dataset_mixture" in keys or "datasets" in keys:
        return None
    if "dataset_mixer" in keys:
        return next((split for split in keys.get("dataset_splits", ["test"]) if "train" not in split), None)
    return keys.get("dataset_test_split", "test")


def _invalid_data_message(error: ValidationError, keys: Mapping[str, Any]) -> str:
    """Explain the first thing that pydantic found wrong with the file's data keys."""
    detail = error.errors()[0]
    location = ".".join(str(part) for part in detail["loc"])
    if detail["type"] == "extra_forbidden":
        return (
            f"{location} cannot be honoured, so take `{detail['loc'][-1]}` out. The rows' format is told from their "
            "columns, and dataset.columns names any that are unusual."
        )
    return f"{', '.join(keys)} cannot be honoured: {location}: {detail['msg']}."
