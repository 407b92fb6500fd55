"""Runs that the first release finished and then could not open. Their weights were good."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from tests.support.commands import answer
from tests.support.runs import PLAIN_DPO, Result, train_here
from tests.support.tiny import PAIRS, write_rows

# Tied embeddings with `model.add_tokens=['<tool>']`, named by their `adapter.modules_to_save`.
WITH_TOKENS = ["head", "embeddings", "both"]
WITH_DOTS = ["dot", "dot-model"]  # `dataset.path=.` and `model.name=.`


@pytest.fixture(autouse=True)
def _unpacked(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format_1_combined.tar.xz") as archive:
        archive.extractall(filter="data")
    for record in (*Path().glob("*/config.yaml"), *Path().glob("**/adapter_config.json")):
        if record.name == "config.yaml" or record.parts[0] != "first":  # `second` holds a digest of that one
            record.write_text(record.read_text().replace("/tmp/example", str(tmp_path)))


def evaluated_loss(name):
    return answer("evaluate", f"run={name}", "generate=0")["metrics"]["loss"]["tuned"]["value"]


def own_loss(name):
    """Return the final held-out loss in a run's summary, for comparing with a tolerance."""
    return pytest.approx(Result(Path(name)).summary["eval_after"]["loss"], abs=1e-5)


@pytest.mark.parametrize("name", WITH_TOKENS + WITH_DOTS)
def test_it_evaluates_to_its_own_score_chats_and_exports(name):
    before = {file: file.read_bytes() for file in Path(name, "model").iterdir()}
    assert evaluated_loss(name) == own_loss(name)
    assert answer("chat", f"run={name}", "prompt=red", "max_new_tokens=3", "compare=true")["reply"]
    answer("export", f"run={name}", "to=merged")
    later = train_here("sft", f"resume={name}", "fresh=true", "model.name=merged", "output_dir=later")
    assert later.summary["eval_before"]["loss"] == own_loss(name)
    assert before == {file: file.read_bytes() for file in Path(name, "model").iterdir()}


@pytest.mark.parametrize("name", WITH_TOKENS)
def test_a_later_stage_begins_where_it_ended_and_loads_in_plain_peft(name):
    same_rows = ["dataset.path=data/rows.jsonl", "dataset.eval_fraction=0.25"]
    sft = train_here("sft", f"model.name={name}", *same_rows)
    assert sft.summary["eval_before"]["loss"] == own_loss(name)
    dpo = train_here("dpo", PLAIN_DPO, f"model.name={name}", f"dataset.path={write_rows(Path('pairs.jsonl'), PAIRS)}")
    assert dpo.losses[0] == pytest.approx(0.693147, abs=1e-5)
    assert evaluated_loss(dpo.folder) == own_loss(dpo.folder)
    for later in (sft, dpo):
        model = AutoPeftModelForCausalLM.from_pretrained(later.folder / "model")
        assert model(torch.tensor([[1]])).logits.isfinite().all()


@pytest.mark.parametrize("name", WITH_TOKENS)
def test_an_unfinished_one_ends_as_the_release_would_have_ended_it(name):
    shutil.copytree(name, "begun", ignore=shutil.ignore_patterns("model", "summary.json"))
    assert train_here("sft", "resume=begun").losses == pytest.approx(Result(Path(name)).losses, abs=1e-5)
    assert evaluated_loss("begun") == own_loss(name)


def test_rows_that_it_was_trained_on_are_known_from_its_data():
    """`second` went on from `first`, with its 16 rows and 16 more."""
    assert answer("evaluate", "run=first", "dataset.path=more.jsonl", "generate=0")["rows_seen"] == 12
    assert answer("evaluate", "run=second", "dataset.path=more.jsonl", "generate=0")["rows_seen"] == 24
    later = train_here("sft", "model.name=first", "dataset.path=more.jsonl", "dataset.eval_fraction=0.25")
    assert answer("evaluate", f"run={later.folder}", "generate=0")["rows_seen"] == 0


def test_it_is_said_when_those_rows_cannot_be_known(capsys):
    shutil.rmtree("data")
    train_here("sft", "model.name=first", "dataset.path=more.jsonl")
    assert "rows of an earlier stage are not known" in " ".join(capsys.readouterr().out.split())
    assert answer("evaluate", "run=first", "generate=0")["rows_seen"] is None
