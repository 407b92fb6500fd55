"""A wheel, in an environment of its own that borrows only the libraries, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from recipes import UserError
from recipes.config.compose import compose
from recipes.config.presets import ROOT
from tests.support.runs import python, train_here

PACKAGES = ("recipes", "plugins", "conf")
MINE = """
from recipes import Plugin

class Marks(Plugin):
    def attach(self, trainer, run):
        (run.folder / "marked").touch()
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.slow
@pytest.mark.processes
def test_the_wheel_trains_beside_a_users_own_conf_plugins_and_recipes(tiny_model, tmp_path, monkeypatch):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, f"source/{package}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    files = {str(path.relative_to("source")) for path in Path("source").glob("*/**/*") if path.is_file()}
    offline = ["--quiet", "--no-deps", "--no-index"]
    python("-m", "pip", "wheel", *offline, "--no-build-isolation", "./source")
    (wheel,) = Path().glob("*.whl")
    assert files <= set(zipfile.ZipFile(wheel).namelist())

    python("-m", "venv", "--without-pip", "env")
    python("-m", "pip", "--python", "env/bin/python", "install", *offline, "--ignore-installed", wheel)
    (libraries,) = Path("env/lib").glob("*/site-packages")
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    Path("work").mkdir()
    monkeypatch.chdir("work")
    write({f"{package}/__init__.py": "" for package in PACKAGES} | {"plugins/mine.py": MINE, "conf/sft.yaml": "a: 1"})
    write({"conf/model/my_model.yaml": f"name: {tiny_model}"})
    experiment = ["defaults: [{override /model: my_model}]", "plugins: {mine: {_target_: plugins.mine.Marks}}"]
    write({"conf/experiment/my_run.yaml": "\n".join(["# @package _global_", *experiment, "train: {max_steps: 2}"])})
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    script = tmp_path / "env/bin/tunewright"
    # As a sweep, so that the rank is a new process, which must find all three packages too.
    arguments = [script, "sft", "-m", "+experiment=my_run", "output_dir=sweep"]
    done = subprocess.run(arguments, capture_output=True, text=True, env=environment, timeout=400)

    assert done.returncode == 0, done.stdout + done.stderr
    (summary,) = Path("sweep").glob("*/summary.json")
    assert json.loads(summary.read_text())["steps"] == 2
    assert summary.with_name("marked").exists()
    assert summary.with_name("report.html").exists()

    shutil.rmtree("recipes")
    module = [tmp_path / "env/bin/python", "-m", "recipes.sft"]
    done = subprocess.run(module, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr.count("Use the `tunewright` command")) == (2, 1)


def test_a_users_own_presets_are_found_but_never_taken_for_ours():
    write({"conf/dataset/mine.yaml": "path: a.csv", "conf/dataset/dolly.yaml": "path: b.csv"})
    assert compose("sft", ["dataset=mine"]).dataset.path == "a.csv"
    with pytest.raises(UserError, match=r"dolly\.yaml has the name of a preset that comes with Tunewright"):
        compose("sft", ["+experiment=llama2_qlora_dolly"])


def test_a_plugin_of_ones_own_is_found_in_plugins_and_makes_another_run(small_run):
    plain = train_here("sft", *small_run["sft"], "train.max_steps=1")
    write({"plugins/marking.py": MINE})
    marked = train_here("sft", *small_run["sft"], "train.max_steps=1", "+plugins.mine._target_=plugins.marking.Marks")
    assert marked.folder != plain.folder
    assert (marked.folder / "marked").exists()


def test_the_script_mirrors_the_modules_and_suggests_itself(monkeypatch):
    from recipes.__main__ import COMMANDS
    from recipes.terminal.console import SCRIPT_VARIABLE, command_line

    modules = {file.stem for file in ROOT.glob("recipes/[!_]*.py") if '"__main__"' in file.read_text()}
    assert set(COMMANDS) == modules | {file.parent.name for file in ROOT.glob("recipes/*/__main__.py")}
    monkeypatch.setenv("PATH", "")
    assert command_line("chat", "run=a b") == f"{sys.executable} -m recipes.chat 'run=a b'"
    monkeypatch.setenv(SCRIPT_VARIABLE, "env/bin/tunewright")
    assert command_line("chat") == "env/bin/tunewright chat"


@pytest.mark.slow
@pytest.mark.processes
def test_the_gpu_tests_start_without_pip_or_any_extra(tmp_path):
    absent = ["deepspeed", "fastapi", "hypothesis", "lm_eval", "openai", "pip", "playwright", "sklearn", "submitit"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent})); import pytest; sys.exit(pytest.main())"
    root = Path(__file__).parents[1]
    command = [sys.executable, "-c", hide, "-m", "gpu", f"--basetemp={tmp_path}/inner"]
    no_plugins = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=root, env=no_plugins, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "no GPU" in done.stdout
    assert "tests/test_gpu.py" in done.stdout
    assert "tests/plugins/fast/test_rounding.py" in done.stdout
    steps = subprocess.check_output(["make", "--dry-run", "--always-make", "gpu-test"], cwd=root, text=True)
    assert "pytest -m gpu" in steps
    assert "pip" not in steps
