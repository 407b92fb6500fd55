from pathlib import Path

import pytest

from recipes import RunError
from tests.support.forked import python
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, plugin, reference, train_here


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_it_leaves_weights_and_random_state_untouched(recipe, small_run):
    overrides = [*small_run[recipe], "adapter.dropout=0.3", *["train.disable_dropout=false"] * (recipe == "dpo")]
    checked = train_here(recipe, *overrides, *plugin("CountPasses"), *plugin("WithDryRun"), "output_dir=with")
    on_a_cpu = train_here(recipe, *overrides, *plugin("CountPasses"), "output_dir=without")
    assert_same_training(checked, on_a_cpu, tolerance=0)
    assert [int((run.folder / "passes").read_text()) for run in (checked, on_a_cpu)] == [4, 3]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(("recipe", "tokens"), [("sft", 45), ("dpo", 60)])
def test_when_one_of_two_ranks_runs_out_both_step_down(recipe, tokens, small_run):
    overrides = [*small_run[recipe], *PLAIN_SGD, "train.batch_size=11", "train.num_train_epochs=2"]
    failing = plugin("OutOfMemory", rank=1, tokens=tokens)
    said = python("-m", f"recipes.{recipe}", *overrides, *failing, "devices=2", "output_dir=two").stdout
    assert "micro-batches now take up to" in said  # in the words of rank 0, which had room
    assert_same_training(Result(Path("two")), reference(recipe, *overrides))


def test_a_row_that_does_not_fit_alone_stops_the_run_before_its_first_step(small_run):
    with pytest.raises(RunError, match=r"(?s)longest row.*held: weights.*dataset.max_length"):
        train_here("sft", *small_run["sft"], *plugin("OutOfMemory", tokens=20))
