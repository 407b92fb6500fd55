"""Where presets and experiments are found: in our conf/, and then in the user's folders."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from recipes.core.errors import UserError

ROOT = Path(__file__).resolve().parents[2]  # of the checkout, or of the installed packages
CONF = ROOT / "conf"  # by path rather than as a package, which the user's own conf/ could hide


def user_presets_folder() -> Path | None:
    """Return the user's conf/ in the current folder, or None if there is none or it is the one that we ship."""
    folder = Path("conf").resolve()
    if folder.is_dir() and folder != CONF:
        return folder
    return None


def check_none_is_shadowed(names: Iterable[str], user_folders: Iterable[Path]) -> None:
    """Raise `UserError` if a config, such as `model/qwen3_8b`, is both in our conf/ and in a folder of the user's.

    Where two configs have the same name, Hydra takes ours and says nothing. An exact copy of ours does no harm.
    """
    for folder, name in itertools.product(user_folders, names):
        our_file = CONF / f"{name}.yaml"
        user_file = folder / f"{name}.yaml"
        if our_file.is_file() and user_file.is_file() and our_file.read_bytes() != user_file.read_bytes():
            raise UserError(f"{user_file} has the name of a preset that comes with Tunewright. Rename yours.")


def is_built_in(plugin: Mapping[str, Any] | None) -> bool:
    """Return whether a plugin's entry in the config is one of the defaults that we ship.

    Pass None for a plugin that was handed over as an instance, which has no entry.
    """
    return plugin in default_plugins().values()


@functools.cache
def default_plugins() -> dict[str, dict[str, str]]:
    """Return the config entries, by name, of the plugins that conf/common.yaml gives every run."""
    return yaml.safe_load((CONF / "common.yaml").read_bytes())["plugins"]
