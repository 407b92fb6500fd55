"""What the rows would teach wrongly, or leak into the held-out score, is left out by default."""

import os
import time
from pathlib import Path

import pytest
import torch
import yaml

from recipes import UserError
from recipes.core.run import NO_LOSS
from recipes.data import cache
from recipes.data.examples import Chat, Pair, Tokens
from recipes.data.tokenize.labels import REPLY_TOO_LONG, DoesNotFit
from tests.support.commands import answer, refusal
from tests.support.labelling import Bench
from tests.support.runs import train_here
from tests.support.tiny import EXAMPLES, make_model, words, write_rows

pytestmark = pytest.mark.quick
ASKED = {"role": "user", "content": "red"}
SHORT = {"role": "assistant", "content": words(0, 1)}
LONG = {"role": "assistant", "content": words(0, 40)}


@pytest.mark.parametrize(
    "example",
    [
        Chat([ASKED, LONG]),
        Pair([ASKED], [LONG], [SHORT]),
        Pair([ASKED], [SHORT], [LONG]),
        Tokens({"input_ids": [5] * 50, "labels": [NO_LOSS] * 5 + [5] * 45}),
    ],
)
def test_a_row_whose_reply_would_lose_its_end_is_left_out(example):
    with pytest.raises(DoesNotFit, match=REPLY_TOO_LONG):
        Bench(max_length=32).sequences(example)
    assert Bench("dataset.long_replies=cut", max_length=32).sequences(example)


def test_a_long_chat_keeps_the_replies_that_fit_whole():
    assert Bench(max_length=40).trained(Chat([ASKED, SHORT, ASKED, LONG])) == [["red<|im_end|>"]]


def test_text_with_loss_throughout_is_still_cut():
    (row,) = Bench(max_length=32).sequences(Tokens({"input_ids": [5] * 50, "labels": [5] * 50}))
    assert len(row["input_ids"]) == 32


@pytest.fixture
def base_that_never_stops():
    """Return the settings of a run on a base model that has never learnt the token on which its template ends turns.

    That token's row in the output head is zero, and so far from any hidden state, as an untrained row may be.
    """
    from safetensors.torch import load_file, save_file

    file = make_model(Path("base"), eos_token_id=1) / "model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"][3] = 0
    save_file(weights, file, metadata={"format": "pt"})
    rows = [{"prompt": f"#{n}", "completion": "sun moon"} for n in range(8)] + EXAMPLES[:1]
    return ["model.name=base", f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", "dataset.eval_fraction=0"]


def test_an_end_token_that_the_model_has_never_learnt_is_trained(base_that_never_stops):
    settings = [*base_that_never_stops, "train.max_steps=25", "train.learning_rate=1e-2"]
    for trains in (True, False):
        run = train_here("sft", *settings, f"model.train_end_token={trains}")
        assert answer("chat", f"run={run.folder}", "prompt=#1", "max_new_tokens=6")["ended"] == trains


def test_a_layout_that_cannot_train_the_end_token_is_refused(base_that_never_stops):
    with pytest.raises(UserError, match=r"has yet to learn <\|im_end\|>. Use parallel=fsdp"):
        train_here("sft", *base_that_never_stops, "parallel=zero3")


def test_after_plain_text_the_end_token_is_still_known_to_be_new(base_that_never_stops):
    text = f"dataset.path={write_rows(Path('text.jsonl'), [{'text': words(n, 9)} for n in range(8)])}"
    train_here("sft", "model.name=base", text, "train.max_steps=1", "output_dir=first")
    with pytest.raises(UserError, match="the adapter that this run continues does not train it"):
        train_here("sft", *base_that_never_stops, "model.name=first")
    answer("export", "run=first", "to=merged")
    later = train_here("sft", *base_that_never_stops, "model.name=merged", "train.max_steps=1")
    assert yaml.safe_load((later.folder / "config.yaml").read_text())["run"]["added_token_ids"] == [3]


def test_rows_of_eval_path_that_share_only_their_first_question_are_scored(tiny_model):
    rows = [{"system": words(n, 3), "prompt": "Summarise it.", "completion": words(n, 1)} for n in range(12)]
    train = write_rows(Path("train.jsonl"), rows[:8])
    test = write_rows(Path("test.jsonl"), rows[7:])
    found = answer("preview", f"model.name={tiny_model}", f"dataset.path={train}", f"dataset.eval_path={test}")
    assert found["held_out_sequences"] == 4


def test_rows_of_eval_path_that_are_trained_on_are_not_scored(tiny_model):
    data = [
        f"model.name={tiny_model}",
        f"dataset.path={write_rows(Path('train.jsonl'), EXAMPLES[:11])}",
        f"dataset.eval_path={write_rows(Path('test.jsonl'), EXAMPLES[8:])}",
    ]
    found = answer("preview", *data)
    with_overlap = answer("preview", *data, "dataset.eval_overlap=keep")
    assert (found["train_sequences"], found["held_out_sequences"], with_overlap["held_out_sequences"]) == (11, 5, 8)
    assert "3 of the 8 rows of dataset.eval_path are left out" in found["warnings"][0]


def test_the_cache_keeps_to_its_limit_but_spares_what_is_in_use(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    monkeypatch.setenv("TUNEWRIGHT_CACHE_GB", "2.5e-6")

    def add_entry(key, age):
        folder = cache.cached(key, lambda folder: (folder / "tokens").write_bytes(bytes(1000)))
        os.utime(folder, (time.time() - age,) * 2)

    def keys_left():
        return sorted(folder.name[0] for folder in cache.cache_root().iterdir() if folder.is_dir())

    with cache.holding_entries():
        add_entry("a", 400)
        with cache.holding_entries():
            add_entry("b", 300)
        add_entry("c", 200)
        assert keys_left() == ["a", "c"]
    add_entry("d", 100)
    assert keys_left() == ["c", "d"]

    monkeypatch.setenv("TUNEWRIGHT_CACHE_GB", "lots")
    assert "expected a number of gigabytes" in refusal("preview", f"model.name={make_model(Path('model'))}")


def test_grpo_learns_nothing_from_replies_that_were_cut(unpaired_run, capsys):
    settings = [one for one in unpaired_run["grpo"] if "mask_truncated" not in one]
    run = train_here(
        "grpo", *settings, "train.max_completion_length=2", "train.max_steps=1", "train.learning_rate=1e-2"
    )
    assert (run.metrics[1]["completions/clipped_ratio"], run.metrics[1]["grad_norm"]) == (1, 0)
    assert not any(weight.any() for name, weight in run.weights.items() if "lora_B" in name)
    assert "Raise train.max_completion_length" in " ".join(capsys.readouterr().out.split())


def test_a_cut_reply_never_outscores_a_whole_one():
    from recipes.methods.grpo.advantages import without_gain_from_cutting

    rewards = torch.tensor([[1.0, 0.5, 0.2, 0.1], [1.0, 0.5, 0.2, 0.1]])[..., None]
    is_cut = torch.tensor([[True, False, False, True], [True] * 4])
    expected = torch.tensor([[0.2, 0.5, 0.2, 0.1], [1.0, 0.5, 0.2, 0.1]])[..., None]
    assert torch.equal(without_gain_from_cutting(rewards, is_cut), expected)
