"""Memory runs out in mid-run."""

import json
from pathlib import Path

import pytest
from torch.distributed.fsdp import FSDPModule

from recipes import RunError
from recipes.core.run import Placement
from recipes.distributed.spawn import device_environment
from tests.support import forked
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, plugin, reference, torchrun, train_here

# Two passes a step on one rank, so that the second fails with the first one's gradients in place.
RUN = [*PLAIN_SGD, "train.max_steps=4", "train.micro_batch_size=2"]
CASES = [(recipe, where) for recipe in ("sft", "dpo") for where in ("forward", "backward")]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("recipe", "where"), CASES)
def test_the_step_is_done_again_with_the_same_dropout(recipe, where, small_run, capsys):
    run = [*small_run[recipe], *RUN, "adapter.dropout=0.2", *["train.disable_dropout=false"] * (recipe == "dpo")]
    broken = train_here(recipe, *run, *plugin("RunsOut", where=where, spared=1))
    assert "rank 0 ran out of memory after step 2. The step is done again" in capsys.readouterr().out
    assert_same_training(broken, reference(recipe, *run), tolerance=1e-6)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("workers", [0, 1])
def test_passes_shrink_until_they_fit_and_stay_so(workers, small_run, capsys):
    run = [*small_run["sft"], *PLAIN_SGD, "train.batch_size=11", "train.max_steps=4"]
    failing = plugin("OutOfMemory", tokens=45, from_step=2)
    broken, said = train_here("sft", *run, *failing, f"train.dataloader_num_workers={workers}"), capsys.readouterr().out
    assert "micro-batches now take up to" in said
    assert "out of memory after step 3" not in said
    assert_same_training(broken, reference("sft", *run))


def test_held_out_rows_are_scored_again_and_counted_once(small_run, capsys):
    run = [*small_run["dpo"], *RUN]
    broken = train_here("dpo", *run, *plugin("RunsOut", where="scoring", step=5, spared=1))
    assert "ran out of memory after step 4" in capsys.readouterr().out
    assert_same_training(broken, reference("dpo", *run), tolerance=1e-6)


def test_a_run_that_cannot_shrink_is_saved_and_goes_on_from_there(small_run):
    run = [*small_run["sft"], *RUN, "train.logging_steps=4"]
    failing = [*plugin("RunsOut", where="backward", times=99), "output_dir=broken"]
    with pytest.raises(
        RunError, match=r"(?s)after step 2.*held: weights.*dataset.max_length.*saved as of step 2.*resume=broken"
    ):
        train_here("sft", *run, *failing)
    Path("calm").touch()
    broken, whole = train_here("sft", *run, *failing), train_here("sft", *run)
    assert [step["step"] for step in broken.metrics] == [0, 2, 4]
    assert broken.summary["train_loss"] == pytest.approx(whole.summary["train_loss"], abs=1e-5)
    assert broken.summary["eval_after"] == pytest.approx(whole.summary["eval_after"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_when_one_of_two_ranks_runs_out_both_do_the_step_again(layout, small_run):
    if layout == "fsdp" and not hasattr(FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot reset FSDP, so the run saves and stops")
    adapters = {("dpo", "backward"): "none"}
    runs = {case: [*small_run[case[0]], *RUN, f"adapter={adapters.get(case, 'lora')}"] for case in CASES}
    jobs = []
    for (recipe, where), run in runs.items():
        failing = plugin("RunsOut", where=where, rank=1, spared=int((recipe, where) == ("sft", "backward")))
        jobs.append(
            [recipe, *run, *failing, "train.micro_batch_size=1", f"parallel={layout}", f"output_dir={recipe}-{where}"]
        )
    said = forked.python(*torchrun(2), "-m", "tests.support.many_runs", json.dumps(jobs)).stdout
    assert said.count("rank 1 ran out of memory") == len(CASES)
    for (recipe, where), run in runs.items():
        assert_same_training(Result(Path(f"{recipe}-{where}")), reference(recipe, *run))


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(("layout", "saved"), [("fsdp", 2), ("zero2", 1)])
def test_a_sharded_run_that_cannot_go_on_says_what_it_has(layout, saved, small_run):
    """DeepSpeed's ranks cannot leave a step, so they have only their last checkpoint."""
    failing = plugin("RunsOut", where="backward", rank=1, times=99, step=saved + 1)
    run = [
        *small_run["sft"],
        *RUN,
        f"parallel={layout}",
        *failing,
        "output_dir=run",
        *["train.save_steps=1"] * (saved == 1),
    ]
    codes, said = forked.run("sft", run, ranks=2)
    assert codes == [1, 1]
    assert f"rank 1 ran out of memory after step {saved}" in said
    assert f"The run is saved as of step {saved}." in said
    Path("calm").touch()
    assert forked.run("sft", run, ranks=2)[0] == [0, 0]
    assert_same_training(Result(Path("run")), reference("sft", *small_run["sft"], *RUN))


@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_are_expandable_unless_the_user_has_set_the_allocator(own, monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.setenv(name, "max_split_size_mb:128" if name == own else "")
    environment = device_environment(Placement("cuda", 1, "", "", gpus=("GPU-0",)))
    assert environment.get("PYTORCH_ALLOC_CONF") == (None if own else "expandable_segments:True")
