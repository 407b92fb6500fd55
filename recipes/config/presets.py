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


def user_presets_folder() -> Path | None:
    """Return the user's conf/ in the current folder, or None if there is none or it is the one that we ship."""
    folder = Path("conf").resolve()
    if folder.is_dir() and folder != CONF:
        return folder
    return None


def check_no_preset_is_shadowed(choices: Mapping[str, str | None]) -> None:
    """Raise `UserError` if a chosen preset is both in our conf/ and in the user's, with different contents.

    `choices` has the option that Hydra took from each config group. Where two presets have the same name, Hydra takes
    ours and says nothing.
    """
    user_folder = user_presets_folder()
    if user_folder is None:
        return

    for group, option in choices.items():
        file = f"{group}/{option}.yaml"
        our_file = CONF / file
        user_file = user_folder / file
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
