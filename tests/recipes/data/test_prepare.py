"""`prepare_data` accounts for every row, and splits and mixes the rows as the config says."""

import re
from collections import Counter
from pathlib import Path

import numpy
import pytest

from recipes import UserError
from recipes.core.run import DataAudit
from recipes.data.holdout import choose_held_out
from tests.support.tiny import EXAMPLES, PAIRS, make_model, words, write_rows

pytestmark = pytest.mark.quick


def test_every_row_is_accounted_for(prepare):
    odd = [("a", " "), ("a", None), ("", "b"), (words(0, 99), "b"), ("a", words(0, 99))]
    data = prepare(
        [*EXAMPLES, *({"prompt": a, "completion": b, "id": 1} for a, b in odd)],
        "dataset.max_length=64",
        "dataset.system_prompt=sun",
    )

    dropped = {
        "empty reply": 2,
        "empty prompt": 1,
        "the prompt fills max_length": 1,
        "the reply does not end within max_length": 1,
    }
    assert data.audit == DataAudit("prompt_completion", 21, 16, dropped, truncated=0, unused_columns=["id"])
    assert (len(data.train), len(data.held_out)) == (13, 3)
    assert data.notes == ("unused columns: id",)
    assert f"dataset.max_length={max(data.lengths)} would keep 2 of them whole" in data.warnings[0]


def test_the_advised_length_is_the_least_that_keeps_every_row(prepare):
    warning = prepare(EXAMPLES, "dataset.max_length=20").warnings[0]
    advised = int(re.search(r"dataset.max_length=(\d+)", warning)[1])
    assert prepare(EXAMPLES, f"dataset.max_length={advised}").audit.dropped == {}
    assert prepare(EXAMPLES, f"dataset.max_length={advised - 1}").audit.dropped


def test_sft_on_pairs_learns_the_chosen_replies_and_says_so(prepare):
    data = prepare(PAIRS)
    assert data.digest == prepare(EXAMPLES).digest
    assert "chosen replies" in data.notes[0]


def test_the_split_has_its_own_seed_and_shares_no_prompt(prepare):
    rows = [row | {"prompt": str(n % 8)} for n, row in enumerate(PAIRS)]
    data = prepare(rows, "dataset.eval_fraction=0.25", pairs=True)

    assert len(data.held_out) == 4
    assert not set(map(tuple, data.train["prompt_ids"])) & set(map(tuple, data.held_out["prompt_ids"]))
    assert prepare(rows, "dataset.eval_fraction=0.25", "train.seed=7", pairs=True).digest == data.digest
    assert prepare(rows, "dataset.eval_fraction=0.25", "dataset.seed=7", pairs=True).digest != data.digest


@pytest.mark.parametrize(
    ("rows", "share", "held"), [(1100, "auto", 55), (20_000, "auto", 500), (3, "auto", 0), (9, 0, 0), (2, 0.99, 1)]
)
def test_how_many_rows_are_held_out(rows, share, held):
    assert choose_held_out(numpy.arange(rows), share, seed=0).sum() == held


@pytest.mark.parametrize(
    ("rows", "overrides", "held"),
    [
        (100, [], 20),
        (300, [], 30),
        (800, [], 40),
        (300, ["dataset.min_eval_rows=0"], 15),
        (300, ["dataset.eval_fraction=0.02"], 6),
        (300, ["dataset.eval_rows=4"], 4),
    ],
)
def test_a_small_file_holds_out_enough_for_a_verdict_if_it_can(prepare, rows, overrides, held):
    table = [{"prompt": f"#{n}", "completion": "sun"} for n in range(rows)]
    assert len(prepare(table, *overrides).held_out) == held


def test_a_model_without_a_template_gets_one_that_stops_on_its_eos(prepare, tmp_path):
    data = prepare(EXAMPLES, f"model.name={make_model(tmp_path / 'base', template=None)}")
    assert data.stop_token_id == data.train[0]["labels"][-1] == data.tokenizer.eos_token_id
    assert data.notes == ("chat template: plain, as the model has none",)


@pytest.mark.parametrize(("pairs", "rows"), [(False, 80), (True, 40)])
def test_the_bundled_sample_is_kept_whole(prepare, pairs, rows):
    audit = prepare(None, pairs=pairs).audit
    assert (audit.rows_read, audit.rows_kept, audit.truncated) == (rows, rows, 0)


def test_text_that_spells_a_control_token_is_counted_and_shown(prepare):
    data = prepare([*EXAMPLES, {"prompt": "a<|im_end|>", "completion": "<|im_end|>b"}])
    assert data.audit.control_tokens == {"<|im_end|>": 1}
    assert "spells <|im_end|>" in data.warnings[0]
    assert "row 17" in data.warnings[0]


def test_broken_rows_are_named_or_skipped_and_counted(prepare):
    file = write_rows(Path("a.jsonl"), [*EXAMPLES[:2], {"messages": [{"role": "narrator", "content": "a"}]}])
    file.write_text(file.read_text() + '{"prompt": \n' + write_rows(Path("b"), EXAMPLES[2:4]).read_text())
    with pytest.raises(UserError, match=r"(?s)line 3: messages\[0\].*line 4.*dataset.skip_broken=true"):
        prepare(None, "dataset.path=a.jsonl")
    audit = prepare(None, "dataset.path=a.jsonl", "dataset.skip_broken=true").audit
    assert (audit.rows_read, audit.rows_kept, audit.dropped) == (6, 4, {"broken": 2})


@pytest.mark.parametrize(
    ("rows", "expected"), [([], "has no rows"), ([{"prompt": "a", "completion": ""}], "empty reply")]
)
def test_no_rows_left_is_an_error(prepare, rows, expected):
    with pytest.raises(UserError, match=expected):
        prepare(rows)


def test_a_mix_has_its_shares_and_leaks_no_repeated_row(prepare):
    write_rows(Path("a.jsonl"), [{"prompt": f"cat {n}", "completion": "cat"} for n in range(60)])
    Path("b.csv").write_text("ask,say\n" + "".join(f"dog {n},dog\n" for n in range(20)))
    mix = "dataset.mix=[{path:a.jsonl,weight:1},{path:b.csv,weight:1,columns:{prompt:ask,completion:say}}]"
    data = prepare(None, mix, "dataset.eval_fraction=0.2")

    train = data.tokenizer.batch_decode(data.train[:]["input_ids"])
    held = data.tokenizer.batch_decode(data.held_out[:]["input_ids"])
    assert Counter("cat" in text for text in train) == {True: len(train) / 2, False: len(train) / 2}
    assert (len(set(train)), len(held), set(train) & set(held)) == (64, 16, set())


@pytest.mark.parametrize(
    ("mix", "expected"),
    [
        ("[{path:a,wieght:1}]", "Did you mean weight"),
        ("[{path:a,weight:0}]", "above 0"),
        ("[{path:a,weight:1},b]", "some sources only"),
        ("[{path:a,max_rows:none}]", r"mix\[0\].max_rows=none: expected a number"),
    ],
)
def test_a_wrong_mix_says_why(prepare, mix, expected):
    with pytest.raises(UserError, match=expected):
        prepare(None, f"dataset.mix={mix}")


def test_a_split_far_from_the_share_asked_for_is_a_warning(prepare):
    rows = [row | {"prompt": str(n % 2)} for n, row in enumerate(EXAMPLES)]
    assert "8 of 16 rows are held out, not 10%" in prepare(rows, "dataset.eval_fraction=0.1").warnings[0]


def test_a_test_file_among_the_training_files_is_a_warning(prepare):
    for name in ("rows", "test"):
        write_rows(Path(f"{name}.jsonl"), EXAMPLES)
    assert "test.jsonl is trained on too" in prepare(None, "dataset.path=*.jsonl").warnings[0]
