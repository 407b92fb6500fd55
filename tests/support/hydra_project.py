"""A user's folder in the shape of the popular Hydra templates."""

import shutil
import textwrap
from pathlib import Path

import pytest

from recipes.config.presets import ROOT
from tests.support.tiny import ROWS, write_rows

PROJECT = ["-cn", "project"]


@pytest.fixture
def hydra_project():
    """Copy examples/hydra_project into the current folder, with rows for its experiment."""
    shutil.copytree(ROOT / "examples" / "hydra_project", ".", dirs_exist_ok=True)
    Path("data").mkdir()
    write_rows(Path("data/tickets.jsonl"), ROWS["sft"])


def write_config(name, text, folder="conf"):
    file = Path(folder, f"{name}.yaml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(text).lstrip())


def write_global_config(name, text):
    """Write a config whose keys start at the top, as an experiment's do."""
    write_config(name, "# @package _global_\n" + textwrap.dedent(text))
