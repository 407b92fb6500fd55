"""A run that goes on from another: what it holds out, what it inherits, and what is advised when that fails."""

import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from recipes import UserError
from recipes.run_folder.held_out import read_held_out
from recipes.run_folder.prompts import read_prompts
from tests.support.commands import answer, refusal
from tests.support.runs import assert_same_training, copy_as_unfinished, train_here
from tests.support.tiny import EXAMPLES, PAIRS, words, write_rows

SHORT = ["dataset.eval_fraction=0.2", "train.max_steps=2", "train.save_steps=1", "keep_optimizer=true"]


def numbered(name, numbers):
    rows = [{"prompt": f"#{number}# {words(number, 2)}", "completion": words(number, 3)} for number in numbers]
    return f"dataset.path={write_rows(Path(name), rows)}"


def held_out(run):
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    return {int(tokenizer.decode(row["input_ids"]).split("#")[1]) for row in read_held_out(run.folder)}


def rewound(run):
    copy_as_unfinished(run.folder, "begun", without="checkpoint-2")
    return "resume=begun"


@pytest.fixture(params=["lora", "none"])
def first(request, tiny_model):
    rows = numbered("old.jsonl", range(100))
    return train_here("sft", f"model.name={tiny_model}", rows, *SHORT, f"adapter={request.param}", "output_dir=first")


@pytest.mark.slow_after(1)
def test_no_row_is_held_out_that_any_earlier_stage_trained_on(first):
    second = train_here("sft", "model.name=first", numbered("other.jsonl", range(100, 150)), *SHORT)
    Path("old.jsonl").unlink()
    third = train_here(
        "sft", f"model.name={second.folder}", numbered("all.jsonl", range(200)), *SHORT, "dataset.seed=1"
    )

    trained = set(range(150)) - held_out(first) - held_out(second)
    assert (len(held_out(third)), held_out(third) & trained) == (40, set())
    assert answer("evaluate", f"run={third.folder}", "generate=0")["rows_seen"] == 0
    scored = answer("evaluate", f"run={second.folder}", "dataset.path=all.jsonl", "generate=0")
    assert (scored["rows"], scored["rows_seen"]) == (200, len(trained))
    assert "was trained on the prompts of 120 of these 200 rows" in " ".join(scored["notes"])
    assert_same_training(train_here("sft", rewound(third)), third)


@pytest.mark.slow_after(1)
def test_seen_rows_are_left_out_of_an_evaluation_file(first, capsys):
    given = numbered("held.jsonl", range(110)).replace("path", "eval_path")
    second = train_here("sft", "model.name=first", numbered("new.jsonl", range(200, 210)), given)
    assert held_out(second) == held_out(first) | set(range(100, 110))
    assert "80 of the 110 rows of dataset.eval_path are left out" in " ".join(capsys.readouterr().out.split())


def test_a_pair_counts_as_seen_by_its_prompt(tiny_model):
    examples, pairs = write_rows(Path("a.jsonl"), EXAMPLES[:12]), write_rows(Path("b.jsonl"), PAIRS)
    sft = train_here("sft", f"model.name={tiny_model}", f"dataset.path={examples}", "dataset.eval_fraction=0")
    dpo = train_here("dpo", f"model.name={sft.folder}", f"dataset.path={pairs}", "dataset.eval_fraction=0.5")
    assert len(read_held_out(dpo.folder)) == 2  # half of the new ones
    assert answer("evaluate", f"run={dpo.folder}", f"dataset.path={pairs}", "generate=0")["rows_seen"] == 14


def test_a_prompts_digest_never_changes(tiny_model):
    import xxhash

    rows = write_rows(Path("a.jsonl"), [{"prompt": " Why? ", "completion": "red"}])
    run = train_here("sft", f"model.name={tiny_model}", f"dataset.path={rows}", "dataset.system_prompt=salt")
    assert read_prompts(run.folder).train.tolist() == [xxhash.xxh3_64_intdigest(b"Why?")]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("own", ["adapter=lora", "dataset.system_prompt=null"])
def test_a_resumed_stage_keeps_what_it_did_not_inherit(small_run, own):
    train_here("sft", *small_run["sft"], "adapter=none", "dataset.system_prompt=salt", "output_dir=first")
    second = train_here("sft", *small_run["sft"], *SHORT[1:], "model.name=first", own)
    assert_same_training(train_here("sft", rewound(second)), second)


@pytest.mark.slow_after(1)
def test_new_data_for_a_finished_run_is_answered_with_a_later_stage(first):
    new = numbered("new.jsonl", range(100, 120))
    with pytest.raises(UserError, match="To keep what it has learnt") as refused:
        train_here("sft", "resume=first", new)
    later = train_here("sft", *shlex.split(re.search(r"give (.*?), and", str(refused.value))[1]), new)
    assert answer("evaluate", f"run={later.folder}", "generate=0")["base"] == "first"


@pytest.mark.slow_after(1)
def test_an_earlier_stage_that_has_moved_is_asked_for_and_not_downloaded(first):
    second = train_here("sft", "model.name=first", numbered("new.jsonl", range(100, 120)), *SHORT)
    resume = rewound(second)
    Path("first").rename("moved")
    said = refusal("sft", resume)
    assert ("If it has moved, add model.name=DIR" in said, "download" in said) == (True, False)
    assert_same_training(train_here("sft", resume, "model.name=moved"), second)


def test_a_finished_run_says_so_without_its_data(first, capsys):
    Path("old.jsonl").unlink()
    assert train_here("sft", "resume=first").summary == first.summary
    assert "This run has finished already" in capsys.readouterr().out
