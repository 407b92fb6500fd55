"""Tunewright as an ordinary package: installed outside the checkout, and used beside a user's own folders."""

import ast
import importlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import tunewright
from recipes import UserError
from recipes.config.compose import compose
from recipes.config.plugins import load_plugins
from recipes.config.presets import ROOT
from tests.support.runs import Result, python, train_here
from tests.support.tiny import EXAMPLES, write_rows

SHARED_NAMES = ("recipes", "plugins", "conf")
MINE = """
from tunewright import Plugin

class Marks(Plugin):
    def attach(self, trainer, run):
        (run.folder / f"marked-{type(self).__module__}-{trainer.args.process_index}").touch()
"""
TRAIN_SCRIPT = """
import sys

import plugins.mine
import tunewright

overrides = [*sys.argv[1:], "+plugins.mine._target_=recipes.mine.Marks"]
tunewright.train("sft", overrides, plugins=[plugins.mine.Marks()])
"""
RECIPE_FILE = """
from tunewright import COMPLETIONS, Recipe, run_as_command

def build_trainer(run):
    from trl import SFTTrainer
    from tunewright import StepTrainer, adapted_model, trainer_arguments

    class Trainer(StepTrainer, SFTTrainer):
        pass

    args = trainer_arguments(run, dataset_kwargs={"skip_prepare_dataset": True})
    return Trainer(run, adapted_model(run), args=args)

RECIPE = Recipe("mine", rows=COMPLETIONS, config_class="SFTConfig", build_trainer=build_trainer)

if __name__ == "__main__":
    run_as_command(RECIPE)
"""
# Ends a script: both packages are ours, and so are the built-in plugins.
CHECK_OURS = """
import recipes
from recipes.config.compose import compose
from recipes.config.plugins import load_plugins

assert tunewright.train is recipes.train
assert "device" in load_plugins(compose("sft"))
"""
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def write_users_packages():
    """Give the current folder a Python package with each of our three names, and a plugin in two of them."""
    write({f"{package}/__init__.py": "" for package in SHARED_NAMES})
    write({"plugins/mine.py": MINE, "recipes/mine.py": MINE, "conf/sft.yaml": "a: 1"})


def marks_in(folder):
    return sorted(file.name.removeprefix("marked-") for file in Path(folder).glob("marked-*"))


class Installation:
    """A virtual environment that has Tunewright of its own, and borrows only the libraries from the tests' one."""

    def __init__(self, folder, requirement):
        self.python = folder / "bin/python"
        self.script = folder / "bin/tunewright"
        # pip builds a git URL with the environment's own setuptools, so the libraries come first.
        python("-m", "venv", "--without-pip", folder)
        (libraries,) = folder.glob("lib/*/site-packages")
        (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.run(self.python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement)

    def start(self, *arguments, **options):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.Popen(arguments, env=environment, text=True, **options)

    def run(self, *arguments, code=0):
        """Run a command to its end, and return all that it printed."""
        process = self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        try:
            output, _ = process.communicate(timeout=400)
        finally:
            process.kill()
        assert process.returncode == code, output
        return output

    @contextmanager
    def serving(self, *arguments):
        """Start a `serve` command, and yield its address."""
        output = Path("serve.json")
        with output.open("w") as file:
            server = self.start(*arguments, "port=0", "json=true", stdout=file)
        try:
            deadline = time.monotonic() + 400
            while not output.read_text().endswith("}\n"):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield json.loads(output.read_text())["url"]
        finally:
            server.kill()
            server.wait()

    def assert_predicts_and_serves(self, command, run):
        """`command` is the words that start a Tunewright command."""
        import openai

        rows = write_rows(Path("asked.jsonl"), [{"prompt": EXAMPLES[0]["prompt"]}])
        self.run(*command, "predict", f"run={run}", f"dataset.path={rows}", "to=answers.jsonl", "max_new_tokens=3")
        assert "prediction" in json.loads(Path("answers.jsonl").read_text())

        with self.serving(*command, "serve", f"run={run}") as url:
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)
            chat = [{"role": "user", "content": EXAMPLES[0]["prompt"]}]
            reply = client.chat.completions.create(model=Path(run).name, messages=chat, max_tokens=3)
        assert reply.usage.completion_tokens > 0


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of what a release is built from. The test goes on in an empty folder beside it."""
    folder = tmp_path / "source"
    for package in ("tunewright", *SHARED_NAMES):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    Path("work").mkdir()
    monkeypatch.chdir("work")
    return folder


@pytest.mark.slow
@pytest.mark.processes
def test_the_wheels_commands_train_predict_and_serve_beside_a_users_own_packages(source, tiny_model, tmp_path):
    files = {str(path.relative_to(source)) for path in source.glob("*/**/*") if path.is_file()}
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob(f"tunewright-{tunewright.__version__}-*.whl")
    assert files <= set(zipfile.ZipFile(wheel).namelist())
    installed = Installation(tmp_path / "env", wheel)

    write_users_packages()
    write({"conf/model/my_model.yaml": f"name: {tiny_model}"})
    experiment = ["defaults: [{override /model: my_model}]", "plugins: {mine: {_target_: plugins.mine.Marks}}"]
    write({"conf/experiment/my_run.yaml": "\n".join(["# @package _global_", *experiment, "train: {max_steps: 2}"])})
    # As a sweep, so that the rank is a new process, which must find all three packages too.
    installed.run(installed.script, "sft", "-m", "+experiment=my_run", "output_dir=sweep")

    (summary,) = Path("sweep").glob("*/summary.json")
    assert json.loads(summary.read_text())["steps"] == 2
    assert marks_in(summary.parent) == ["plugins.mine-0"]
    assert summary.with_name("report.html").exists()
    installed.assert_predicts_and_serves([installed.script], summary.parent)

    shutil.rmtree("recipes")
    assert installed.run(installed.python, "-m", "recipes.sft", code=2).count("Use the `tunewright` command") == 1


@pytest.mark.slow
@pytest.mark.processes
def test_scripts_train_with_an_install_from_git_beside_a_users_own_packages(source, small_run, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Release"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    installed = Installation(tmp_path / "env", f"git+{source.as_uri()}")
    write_users_packages()
    write({"train.py": TRAIN_SCRIPT, "my_recipe.py": RECIPE_FILE})
    overrides = [*small_run["sft"], "train.max_steps=1"]

    installed.run(installed.python, "train.py", *overrides, "devices=2", "output_dir=run")
    assert marks_in("run") == ["plugins.mine-0", "plugins.mine-1", "recipes.mine-0", "recipes.mine-1"]
    installed.assert_predicts_and_serves([installed.python, "-m", "tunewright"], "run")

    # Files in place of the folders. As a sweep, so that the rank is a new process.
    for name in SHARED_NAMES:
        shutil.rmtree(name)
    write({"plugins.py": MINE, "recipes.py": "raise SystemExit(3)", "conf.py": "raise SystemExit(3)"})
    plugin = "+plugins.mine._target_=plugins.Marks"
    installed.run(installed.python, "my_recipe.py", "-m", *overrides, plugin, "output_dir=sweep")
    (summary,) = Path("sweep").glob("*/summary.json")
    assert Result(summary.parent).summary["steps"] == 1
    assert marks_in(summary.parent) == ["plugins-0"]


@pytest.mark.processes
@pytest.mark.parametrize("tunewright_first", [True, False])
@pytest.mark.parametrize("layout", ["packages", "plain folders", "files"])
def test_a_users_own_code_stays_importable_in_either_order(layout, tunewright_first):
    files = {}
    imports = []
    for name in SHARED_NAMES:
        if layout == "files":
            files[f"{name}.py"] = MINE
            imports.append(f"from {name} import Marks")
        else:
            files[f"{name}/mine.py"] = MINE
            imports.append(f"import {name}.mine; {name}.mine.Marks")
        if layout == "packages":
            files[f"{name}/__init__.py"] = "from .mine import Marks"
            imports.append(f"from {name} import Marks")
    if tunewright_first:
        imports.insert(0, "import tunewright")
    else:
        imports.append("import tunewright")
    files["script.py"] = "\n".join([*imports, CHECK_OURS])
    write({f"project/{name}": text for name, text in files.items()})  # not the current folder

    assert python("project/script.py").stderr == ""


@pytest.mark.processes
def test_a_users_module_with_the_name_of_one_of_ours_is_reported():
    write({"recipes/__init__.py": "", "recipes/sft.py": ""})
    warning = python("-c", "import tunewright" + CHECK_OURS).stderr
    assert "Tunewright has a recipes.sft too" in warning
    error = python("-c", "import recipes.sft, tunewright", code=1).stderr
    assert "Tunewright needs that name. Rename yours, for example to my_sft." in error

    Path("recipes/sft.py").rename("recipes/my_sft.py")
    assert python("-c", "import recipes.my_sft, tunewright" + CHECK_OURS).stderr == ""


def test_a_target_in_a_file_that_ours_hides_is_explained():
    write({"plugins/adapter.py": MINE})
    with pytest.raises(UserError, match=r"hides your plugins/adapter\.py\. Rename"):
        load_plugins(compose("sft", ["+plugins.mine._target_=plugins.adapter.Marks"]))


def test_type_checkers_see_the_same_public_names_as_programs():
    tree = ast.parse(Path(tunewright.__file__).read_text())
    (type_checking,) = [node for node in tree.body if isinstance(node, ast.If)]
    declared = {}
    for statement in type_checking.body:
        for alias in statement.names:
            declared[alias.asname] = getattr(importlib.import_module(statement.module), alias.name)

    assert set(dir(tunewright)) == {*declared, "__version__"}
    assert all(getattr(tunewright, name) is value for name, value in declared.items())


@pytest.mark.processes
def test_importing_the_package_loads_no_more_libraries_than_importing_recipes():
    added = "before = set(sys.modules); import tunewright; print(*set(sys.modules) - before)"
    modules = python("-c", f"import sys, recipes; {added}").stdout.split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"tunewright", "plugins"}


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
    assert marks_in(marked.folder) == ["plugins.marking-0"]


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
