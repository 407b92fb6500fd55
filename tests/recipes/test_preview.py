import json
import shutil
from pathlib import Path

import pytest
from trl import SFTTrainer

from recipes.preview import preview
from tests.support.runs import python, train_here
from tests.support.tiny import EXAMPLES, PAIRS, write_rows


def previewed(*overrides, recipe="sft", show=3, as_json=True):
    return preview({"recipe": recipe, "show": str(show), "json": str(as_json).lower()}, list(overrides))


def test_it_shows_the_very_tokens_and_labels_that_the_trainer_gets(small_run, monkeypatch):
    seen = []

    def watching(trainer, model, inputs, **options):
        starts = (inputs["position_ids"][0] == 0).nonzero()[1:, 0]  # the rows of a pass stand end to end
        ids, labels = ([row.tolist() for row in inputs[key][0].tensor_split(starts)] for key in ("input_ids", "labels"))
        seen.extend(zip(ids, labels, strict=True))
        return compute_loss(trainer, model, inputs, **options)

    compute_loss = SFTTrainer.compute_loss
    monkeypatch.setattr(SFTTrainer, "compute_loss", watching)
    train_here("sft", *small_run["sft"])
    rows = previewed(*small_run["sft"], show=99)["rows"]
    assert {repr((row["input_ids"], row["labels"])) for row in rows} == set(map(repr, seen))
    assert [row["trained"] for row in rows] == [f"{row['completion']}<|im_end|>" for row in EXAMPLES]


def test_pairs_are_shown_side_by_side(small_run):
    (row,) = previewed(*small_run["dpo"], recipe="dpo", show=1)["rows"]
    assert PAIRS[0]["prompt"] in row["prompt"]
    assert (row["chosen"], row["rejected"]) == tuple(f"{PAIRS[0][side]}<|im_end|>" for side in ("chosen", "rejected"))


def test_a_rows_text_stays_text_in_the_terminal(tiny_model, capsys):
    write_rows(Path("a.jsonl"), [{"prompt": "[bold]\x1b[2J", "completion": "{{ 7 * 7 }}"}])
    previewed(f"model.name={tiny_model}", "dataset.path=a.jsonl", as_json=False)
    shown = capsys.readouterr().out
    assert "[bold]\\x1b[2J<|im_end|>" in shown
    assert "[[{{ 7 * 7 }}<|im_end|>]]" in shown
    assert "1 read" in shown


@pytest.mark.processes
def test_the_command_needs_no_weights_or_devices_and_prints_only_json(tiny_model):
    shutil.copytree(tiny_model, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    report = json.loads(python("-m", "recipes.preview", "model.name=bare", "devices=[7]", "show=2", "json=true").stdout)
    assert (report["rows_read"], report["rows_kept"], report["dropped"], len(report["rows"])) == (80, 80, {}, 2)
    assert "whole number" in python("-m", "recipes.preview", "show=all", code=2).stderr
