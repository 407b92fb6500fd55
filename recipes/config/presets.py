"""Where presets and experiments are found: in our conf/, and then in the current folder's."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from recipes.core.errors import UserError

ROOT = Path(__file__).resolve().parents[2]  # of the checkout, or of the installed packages
CONF = ROOT / "conf"  # by path rather than as a package, which the user's own conf/ could hide


def own_presets() -> Path | None:
    own = Path("conf").resolve()
    return own if own.is_dir() and own != CONF else None


def check_not_doubled(choices: Mapping[str, str | None]) -> None:
    """Given the option that Hydra took from each group. Of two by one name it takes ours, and says nothing."""
    if own := own_presets():
        for file in (f"{group}/{option}.yaml" for group, option in choices.items()):
            ours, theirs = CONF / file, own / file
            if ours.is_file() and theirs.is_file() and ours.read_bytes() != theirs.read_bytes():
                raise UserError(f"{theirs} has the name of a preset that comes with Tunewright. Rename yours.")


def is_built_in(plugin: Mapping[str, Any] | None) -> bool:
    """Given its entry in the config. One that was handed over as an instance has none."""
    return plugin in default_plugins().values()


@functools.cache
def default_plugins() -> dict[str, dict[str, str]]:
    return yaml.safe_load((CONF / "common.yaml").read_bytes())["plugins"]
