import pytest

from recipes.core.base_model import resolve_model
from recipes.core.compose import compose
from recipes.core.run import DataAudit
from recipes.data.holdout import held_out_prompts
from recipes.data.prepare import prepare_data
from tests.support.tiny import EXAMPLES, PAIRS, make_model, words


@pytest.fixture
def prepare(tiny_model):
    def prepared(rows, *overrides, pairs=False):
        config = compose("sft", [f"model.name={tiny_model}", *overrides], names_data=True)
        return prepare_data(config, resolve_model(config.model), {}, pairs=pairs, table=rows)

    return prepared


def test_every_row_is_accounted_for(prepare):
    odd = [("a", " "), ("a", None), ("", "b"), (words(0, 99), "b"), ("a", words(0, 99))]
    data = prepare(
        [*EXAMPLES, *({"prompt": a, "completion": b, "id": 1} for a, b in odd)],
        "dataset.max_length=64",
        "dataset.system_prompt=sun",
    )

    dropped = {"empty reply": 2, "empty prompt": 1, "the prompt fills max_length": 1}
    assert data.audit == DataAudit("prompt_completion", rows_read=21, rows_kept=17, dropped=dropped, truncated=1)
    assert (len(data.train), len(data.held_out)) == (16, 1)
    assert data.notes == ("unused columns: id",)
    assert "Raise dataset.max_length" in data.warnings[0]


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
    ("rows", "share", "held"), [(1100, "auto", 55), (20_000, "auto", 500), (1, "auto", 0), (9, 0, 0), (2, 0.99, 1)]
)
def test_how_many_rows_are_held_out(rows, share, held):
    assert len(held_out_prompts([b"%d" % n for n in range(rows)], share, seed=0)) == held


def test_a_model_without_a_template_gets_one_that_stops_on_its_eos(prepare, tmp_path):
    data = prepare(EXAMPLES, f"model.name={make_model(tmp_path / 'base', template=None)}")
    assert data.stop_token_id == data.train[0]["labels"][-1] == data.tokenizer.eos_token_id
    assert data.notes == ("chat template: plain, as the model has none",)


@pytest.mark.parametrize(("pairs", "rows"), [(False, 80), (True, 40)])
def test_the_bundled_sample_is_kept_whole(prepare, pairs, rows):
    audit = prepare(None, pairs=pairs).audit
    assert (audit.rows_read, audit.rows_kept, audit.truncated) == (rows, rows, 0)


def test_an_unused_column_that_looks_meaningful_is_a_warning(prepare):
    assert "the column question is not used" in prepare([row | {"question": "Q"} for row in EXAMPLES]).warnings[0]
