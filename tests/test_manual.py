"""The README and the docs: their commands run, their links lead somewhere, and the reference has every key."""

import io
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pandas
import pytest
import yaml

import tunewright
from recipes.__main__ import COMMANDS
from recipes.config.compose import compose
from recipes.config.keys import config_keys, key_problem
from recipes.config.presets import CONF, ROOT
from recipes.config.recipes import find_recipe
from recipes.core.config import RECIPES
from tests.support import forked
from tests.support.commands import command
from tests.support.pictures import picture, seeing_model
from tests.support.server import served
from tests.support.tiny import EXAMPLES, LABELLED, PAIRS, WORDS, words, write_rows

pytestmark = pytest.mark.quick
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MARK = re.compile(r"# needs .*(GPU|cluster|network|browser|llama.cpp)")


def blocks(language):
    return [
        block for page in PAGES for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]


def lines(*, marked):
    every = (line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines() if line.strip())
    return list(
        dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in every if bool(MARK.search(line)) == marked)
    )


@pytest.fixture
def a_users_folder(tiny_model):
    """It has the files that the manual names, and the cache has tiny models under the names of two presets."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cached = []
    for preset, model in (("smollm2_135m", tiny_model), ("smolvlm_256m", seeing_model("idefics3"))):
        name = compose("sft", [f"model={preset}"]).model.name
        cached.append(Path(HF_HUB_CACHE, "models--" + name.replace("/", "--")))
        shutil.copytree(model, cached[-1] / "snapshots" / ("a" * 40))
        (cached[-1] / "refs").mkdir()
        (cached[-1] / "refs" / "main").write_text("a" * 40)
    Path("scans").mkdir()
    for number in (1, 2):
        picture(number).save(f"scans/00{number}.jpg")
    Path("my_receipts.csv").write_text(*blocks("csv"))
    write_rows(Path("my_rows.jsonl"), EXAMPLES)
    write_rows(Path("my_pairs.jsonl"), PAIRS)
    pandas.DataFrame(EXAMPLES).to_csv("my_rows.csv", index=False)
    pandas.DataFrame(EXAMPLES[:2])[["prompt"]].to_csv("new_rows.csv", index=False)
    pandas.DataFrame(LABELLED).to_csv("my_ratings.csv", index=False)
    tickets = [
        {"subject": row["prompt"], "body": row["completion"], "team": WORDS[at % 2]} for at, row in enumerate(EXAMPLES)
    ]
    pandas.DataFrame(tickets).to_csv("my_tickets.csv", index=False)
    pandas.DataFrame(tickets[:2])[["body"]].to_csv("new_tickets.csv", index=False)
    Path("book.txt").write_text(words(0, 2000))
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    yield
    for folder in cached:
        shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.usefixtures("a_users_folder")
def test_every_command_that_is_not_marked_runs_in_the_order_of_the_manual():
    for program, *arguments in lines(marked=False):
        if program == "make":  # of its targets, only the demo is not this suite itself
            steps = subprocess.run(["make", "-n", *arguments], cwd=ROOT, capture_output=True, text=True, check=True)
            if arguments == ["demo"]:
                forked.python(
                    "-m", "recipes", *steps.stdout.partition(".venv/bin/tunewright")[2].splitlines()[0].split()
                )
        elif program == "torchrun":
            forked.python("-m", "torch.distributed.run", *arguments)
        elif program == "tunewright" and arguments[0] in (*RECIPES, "simpo.py", "rloo.py", "doctor"):
            forked.python("-m", "recipes", *arguments)
        elif program == "tunewright" and arguments[0] == "serve":
            with served(*arguments[1:]) as client:
                asked = [{"role": "user", "content": EXAMPLES[0]["prompt"]}]
                reply = client.chat.completions.create(model="my-sft", messages=asked, max_tokens=3)
            assert pandas.read_csv("answers.csv")["prediction"][0][:2] == reply.choices[0].message.content[:2]
        elif program == "tunewright":
            command(*arguments, stdin=io.TextIOWrapper(io.BytesIO(b"Hello")))
        else:
            assert [program, *arguments] == [".", ".venv/bin/activate"], "run it here, or mark what it needs"
    assert json.loads(Path("runs/my-dpo/summary.json").read_text())["status"] == "finished"
    assert Path("my-model/model.safetensors").exists()

    for number, block in enumerate(blocks("python")):
        Path(f"block{number}.py").write_text(block)
        forked.python("-m", f"block{number}")
    assert len(list(Path("runs").glob("sft-*-table-*/model"))) == 1


def test_the_marked_commands_have_settings_that_exist():
    checked = 0
    for line in lines(marked=True):
        for at, word in enumerate(line):
            name = word.removeprefix("recipes.") if at and line[at - 1] in ("tunewright", "-m") else None
            if name in ("sft", "dpo", "download"):
                settings = [word for word in line[at + 1 :] if not word.startswith(("-", "recipe=", "hydra"))]
                first_values = [re.sub(r",[^\]]*$", "", setting) for setting in settings]
                compose("dpo" if "dpo" in (name, line[-1]) or "recipe=dpo" in line else "sft", first_values)
                checked += 1
    assert checked > 8


def test_the_example_of_an_experiment_composes():
    (block,) = (block for block in blocks("yaml") if "@package" in block)
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(block)
    assert compose("sft", ["+experiment=mine"]).needs == yaml.safe_load(block)["needs"]


def test_the_reference_has_every_key_and_no_other():
    page = (ROOT / "docs/config.md").read_text()
    named = set(re.findall(r"`([\w.]+)=?`", page))
    assert {key for key in config_keys() if not key.endswith(".name")} <= named
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page.partition("## Keys")[2].partition("\n## ")[0], re.M))
    assert [key for key in re.findall(r"`([\w.]+)`", first_cells) if key_problem(find_recipe("sft"), key)] == []


def test_the_references_defaults_are_the_configs():
    config, compared = compose("sft", names_data=True).model_dump(), 0
    for keys, values in re.findall(r"^\| (`[\w.`, ]+`) \| (.*?) \|", (ROOT / "docs/config.md").read_text(), re.M):
        keys, values = keys.replace("`", "").split(", "), values.split(", ")
        if len(keys) == len(values) and all(re.fullmatch(r"`[^`]*`|-?[\d.]+", value) for value in values):
            for (section, _, key), value in zip((key.partition(".") for key in keys), values, strict=True):
                if section in config:
                    assert (config[section][key] if key else config[section]) == yaml.safe_load(value.strip("`"))
                    compared += 1
    assert compared > 30


def test_the_page_of_python_names_has_every_public_name_and_no_other():
    tables = (ROOT / "docs/python.md").read_text().partition("## Their places")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.M))
    assert sorted(re.findall(r"`(\w+)[^`]*`", first_cells)) == sorted(tunewright.__all__)
    assert all(hasattr(tunewright, name) for name in tunewright.__all__)


def test_every_command_experiment_and_page_is_named():
    everything, readme = "".join(map(Path.read_text, PAGES)), PAGES[0].read_text()
    assert [name for name in COMMANDS if f"tunewright {name}" not in everything] == []
    assert [file for file in CONF.glob("experiment/*") if f"`{file.stem}`" not in everything] == []
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_benchmarks_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else []
        assert anchor in ["", *(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings)], linked
    for name in re.findall(r"`(?:python (?:-m )?)?benchmarks[./](\w+)", page.read_text()):
        assert (ROOT / "benchmarks" / f"{name}.py").exists()
