"""The commands, as a user types them."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import forked
from tests.support.commands import command
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, python, train_here
from tests.support.tiny import EXAMPLES, write_rows

pytestmark = pytest.mark.processes
EXAMPLES_FOLDER = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        (["recipes"], 0, "python -m recipes.dpo"),
        (["tunewright"], 0, "python -m tunewright dpo"),
        (["tunewright", "sft", "model=llama2"], 2, "Did you mean llama2_7b?"),
        (["recipes", "sfft"], 2, "Did you mean sft?"),
        (["recipes", "evaluate", "run=missing"], 2, "run=missing does not exist"),
        (["recipes.chat", "--help"], 0, "compare=true"),
        (["recipes.export", "rn=a"], 2, "Did you mean run=?"),
        (["recipes.sft", "--help"], 0, "quantization: auto, int8, nf4, none"),
        (["recipes.dpo", "--help"], 0, "train.beta=0.05"),
        (["recipes.sft", "model=llama2_7b", "--cfg", "job"], 0, "name: meta-llama/Llama-2-7b-hf"),
        (["recipes.sft", "train.learnign_rate=1"], 2, "Did you mean train.learning_rate?"),
        (["recipes.sft", "--learning-rate", "1"], 2, "Did you mean train.learning_rate?"),
        (["recipes.sft", "model=llama2"], 2, "Did you mean llama2_7b?"),
        (["recipes.dpo", "dataset.path=missing.jsonl"], 2, "dataset.path=missing.jsonl does not exist"),
        (["recipes.sft", "quantization=nf4", "adapter=none", "dataset.path=a.csv"], 2, "2 problems"),
        (["recipes.sft", "-m", "train.batch_size=0,-1"], 2, "0 of 2 jobs finished"),
    ],
)
def test_help_and_mistakes_are_answered_without_torch_and_leave_nothing(arguments, code, expected):
    done = python("-X", "importtime", "-m", *arguments, code=code)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rich" in imported
    assert not imported & {"torch", "transformers", "bokeh"}
    assert expected in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert "Error executing job" not in done.stderr
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_a_run_with_awkward_paths_and_a_users_plugin_prints_a_command_that_works(tiny_model, tmp_path):
    token = "hf_" + "x" * 34
    write_rows(tmp_path / "my data" / "a=b 数据[1].jsonl", EXAMPLES)
    done = python(
        *(
            "-m",
            "recipes.sft",
            f"model.name={tiny_model}",
            "dataset.path=~/my data/a=b 数据[1].jsonl",
            "output_dir=~/é 1",
        ),
        *(
            "+plugins.mine._target_=skip_and_stop.SkipAndStop",
            "+plugins.mine.phrase=12",
            "+plugins.mine.target_loss=50",
        ),
        "train.batch_size=4",
        env={
            "HOME": str(tmp_path),
            "PYTHONPATH": os.pathsep.join([str(EXAMPLES_FOLDER), *sys.path]),
            "HF_TOKEN": token,
        },
    )

    result = Result(tmp_path / "é 1")
    assert result.summary["data"]["dropped"] == {"left out by the plugin mine": 1}
    assert result.summary["steps"] == 1
    assert done.stderr == ""
    assert not any(token.encode() in file.read_bytes() for file in result.folder.rglob("*") if file.is_file())
    suggested = next(line for line in done.stdout.splitlines() if "recipes.chat" in line)
    asked = [*shlex.split(suggested)[1:], "prompt=red", "max_new_tokens=3"]
    assert python(*asked).stdout == command("chat", *asked[2:])[0]  # and so holds nothing that an import prints


LOAD_PLAINLY = """
import json, sys, torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

chat = json.loads(sys.argv[1])
for loader, folder in zip([AutoModelForCausalLM, AutoPeftModelForCausalLM, AutoModelForCausalLM], sys.argv[2:]):
    model, tokenizer = loader.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"][:, :-1]
    labels = ids.clone()
    labels[:, : len(prompt)] = -100
    print(model(ids, labels=labels).loss.item())
assert not {"recipes", "plugins", "trl"} & set(sys.modules)
"""


@pytest.mark.slow
def test_saved_models_load_with_plain_peft_and_transformers(small_run, tmp_path):
    row = EXAMPLES[-1]
    overrides = [*small_run["sft"], *PLAIN_SGD, f"dataset.eval_path={write_rows(tmp_path / 'one.jsonl', [row])}"]
    results = [train_here("sft", *overrides, f"adapter={adapter}") for adapter in ("lora", "dora", "none")]
    chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]

    done = python("-c", LOAD_PLAINLY, json.dumps(chat), *(result.folder / "model" for result in results))

    trained = [result.summary["eval_after"]["loss"] for result in results]
    assert list(map(float, done.stdout.split())) == pytest.approx(trained, abs=1e-4)
    assert trained != pytest.approx([result.summary["eval_before"]["loss"] for result in results], abs=1e-2)


FAULTY = """
import os
from recipes import Plugin

class FailsOnLastRank(Plugin):
    def attach(self, trainer, run):
        if run.config.train.seed == 1 and trainer.args.process_index == trainer.args.world_size - 1:
            raise ZeroDivisionError("on purpose")
"""


def test_a_sweep_runs_each_job_as_if_alone_and_names_the_failures(small_run):
    Path("faulty.py").write_text(FAULTY)
    overrides = [*small_run["sft"], *PLAIN_SGD]
    done = forked.python(
        *("-m", "recipes.sft", "-m", *overrides, "train.seed=1,2", "parallel=ddp", "devices=2", "output_dir=sweep"),
        "+plugins.faulty._target_=faulty.FailsOnLastRank",
        code=1,
    )

    failed, finished = (Result(folder) for folder in sorted(Path("sweep").glob("seed-*")))
    assert "1 of 2 jobs finished" in done.stdout
    assert "train.seed=1 failed: rank 1 failed with ZeroDivisionError: on purpose" in done.stderr
    assert "Traceback" not in done.stderr
    assert f"The best is in {finished.folder.resolve()}" in done.stdout
    for page in (failed.folder, "sweep"):
        assert "ZeroDivisionError: on purpose" in Path(page, "report.html").read_text()
    assert f'href="./{finished.folder.name}/report.html"' in Path("sweep/report.html").read_text()
    assert failed.summary["status"] == "failed"
    assert "Traceback" in (failed.folder / "logs" / "rank1.log").read_text()
    assert finished.summary["world_size"] == 2
    assert_same_training(finished, train_here("sft", *overrides, "train.seed=2"))
