"""What leans on the libraries' insides notices when they change."""

import ast
import tomllib

import pytest
from packaging.requirements import Requirement
from transformers import Trainer

from recipes import UserError
from recipes.compat import checks
from recipes.compat.preferences import LateScoringDPOTrainer
from recipes.compat.trainer import HookedTrainer
from recipes.config.presets import ROOT
from tests.support.runs import train_here

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("is_tested", [True, False])
def test_a_renamed_method_stops_a_run_and_names_the_tested_versions(small_run, monkeypatch, capsys, is_tested):
    monkeypatch.delattr(Trainer, "_get_grad_norm")
    monkeypatch.setitem(checks.TESTED, "trl", checks.TESTED["trl"] if is_tested else "0.1")
    with pytest.raises(UserError, match=r"(?s)_get_grad_norm in transformers.Trainer.*pip install 'trl==\d"):
        train_here("sft", *small_run["sft"])
    assert ("Tunewright SFT" in capsys.readouterr().out) == is_tested  # other versions are checked before it opens


def test_every_private_override_is_checked():
    overrides = {name for kind in (HookedTrainer, LateScoringDPOTrainer) for name in vars(kind) if name[0] == "_"}
    assert {name for name in overrides if name[1] != "_"} <= set(" ".join(checks.RELIED_ON.values()).split())


def test_only_compat_overrides_or_calls_a_trainers_private_methods():
    private = {name for name in dir(LateScoringDPOTrainer) if name[0] == "_" and name[1] != "_"}
    patterns = ("recipes/training/*.py", "recipes/methods/**/*.py", "recipes/*.py", "plugins/**/*.py", "examples/*.py")
    for file in [file for pattern in patterns for file in ROOT.glob(pattern)]:
        tree = ast.parse(file.read_bytes())
        names = {getattr(node, "attr", getattr(node, "name", None)) for node in ast.walk(tree) if node not in tree.body}
        assert (file.name, private & names) == (file.name, set())


def test_no_later_minor_version_can_be_installed():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = {need.name: need.specifier for need in needs}
    assert checks.are_tested()
    for name, version in checks.TESTED.items():
        major, minor = version.split(".")
        assert f"{version}.99" in allowed[name]
        assert f"{major}.{int(minor) + 1}" not in allowed[name]
