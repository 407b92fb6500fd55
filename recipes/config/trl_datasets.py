"""The four ways in which TRL's and the handbook's YAML files name their data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recipes.core.errors import UserError

_OF_ONE = ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split")
_OF_THE_MIXER = ("dataset_mixer", "dataset_configs", "dataset_splits")
DATA_KEYS = (*_OF_ONE, *_OF_THE_MIXER, "datasets", "dataset_mixture", "test_split_size")
_FIELDS = ("messages", "prompt", "completion", "chosen", "rejected", "text")


class _Entry(BaseModel):
    """In TRL's words, or in the handbook's."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True)

    path: str = Field(alias="id")
    name: str | None = Field(None, alias="config")
    data_dir: str | None = None
    data_files: str | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = Field(None, alias="weight")

    def source(self) -> dict[str, Any]:
        if self.fraction not in (None, 1):
            raise UserError(
                f"the share {self.fraction} of {self.path} cannot be honoured, as rows are not counted before they are "
                "read. Name the sources in dataset.mix, each with its max_rows."
            )
        columns = {name: name for name in self.columns or () if name in _FIELDS}
        found = {"path": self.data_files or self.path, "subset": self.name, "data_dir": self.data_dir}
        if self.data_files and self.path not in ("json", "csv", "parquet", "text", "arrow"):
            found["path"] = f"{self.path}/{self.data_files}"
        found |= {"split": self.split if self.split != "train" else None}
        return {key: value for key, value in (found | {"columns": columns}).items() if value}


class _Mixture(BaseModel):
    model_config = ConfigDict(extra="forbid")

    datasets: list[_Entry] = Field(min_length=1)
    seed: int | None = None
    test_split_size: int | float | None = None


def data_settings(keys: Mapping[str, Any], *, evaluates: bool) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Their keys, our settings, and any remark."""
    named = [key for key in ("dataset_mixture", "datasets", "dataset_mixer", "dataset_name") if key in keys]
    if named[1:]:
        raise UserError(f"both {named[0]} and {named[1]} name the rows. Take one out.")
    if not keys:
        return
    try:
        mixture, test_split = _as_mixture(keys)
    except ValidationError as error:
        detail = error.errors()[0]
        place = ".".join(map(str, detail["loc"]))
        if detail["type"] == "extra_forbidden":
            raise UserError(
                f"{place} cannot be honoured, so take `{detail['loc'][-1]}` out. The rows' format is told from their "
                "columns, and dataset.columns names any that are unusual."
            ) from None
        raise UserError(f"{', '.join(keys)} cannot be honoured: {place}: {detail['msg']}.") from None
    except (TypeError, AttributeError, ValueError):
        raise UserError(f"{', '.join(keys)} cannot be honoured: that is not the shape that TRL takes.") from None
    sources = [entry.source() for entry in mixture.datasets]
    settings = {"dataset.mix": sources} if sources[1:] else {f"dataset.{key}": part for key, part in sources[0].items()}
    yield ", ".join(keys), settings | ({"dataset.seed": mixture.seed} if mixture.seed is not None else {}), ""
    size = mixture.test_split_size
    if size:
        yield "(held out)", {"dataset.eval_rows" if isinstance(size, int) else "dataset.eval_fraction": size}, ""
    elif not evaluates:
        yield "(held out)", {"dataset.eval_fraction": 0}, "the file evaluates nothing, so all rows are trained on"
    elif test_split and not sources[1:]:
        yield "(held out)", {"dataset.eval_split": test_split}, ""
    else:
        yield "(held out)", {}, "a share of the training rows is held out, and no test split is read"


def _as_mixture(keys: Mapping[str, Any]) -> tuple[_Mixture, str | None]:
    if "dataset_mixture" in keys:
        return _Mixture.model_validate(keys["dataset_mixture"]), None
    test_split, split = keys.get("dataset_test_split", "test"), keys.get("dataset_train_split", "train")
    if "dataset_mixer" in keys:
        splits = keys.get("dataset_splits", ["train", "test"])
        subsets = keys.get("dataset_configs") or [None] * len(keys["dataset_mixer"])
        entries = [
            {"path": path, "name": subset, "split": split, "fraction": share}
            for (path, share), subset in zip(keys["dataset_mixer"].items(), subsets, strict=True)
            for split in splits
            if "train" in split
        ]
        test_split = next((split for split in splits if "train" not in split), None)
    elif "datasets" in keys:
        entries, test_split = keys["datasets"], None
    else:
        entries = [{"path": keys.get("dataset_name"), "name": keys.get("dataset_config"), "split": split}]
    return _Mixture.model_validate({"datasets": entries, "test_split_size": keys.get("test_split_size")}), test_split
