"""Whatever ends a run, the same command again gives the unbroken run's result."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.support import forked
from tests.support.runs import Result, assert_same_training, plugin

pytestmark = pytest.mark.processes
# Three epochs of three steps.
RUN = ["train.max_steps=8", "train.learning_rate=1e-3", "adapter.dropout=0.2", *plugin("Mishap")]


_UNBROKEN = {}  # by recipe, ranks and overrides


class Runs:
    def __init__(self, small_run, recipe, *overrides, ranks=1):
        dropout = ["train.disable_dropout=false"] * (recipe == "dpo")
        self.recipe, self.ranks, self.overrides = recipe, ranks, [*small_run[recipe], *RUN, *dropout, *overrides]

    def run(self, mishap=None, *, code=0, folder="broken"):
        Path("mishap").write_text(mishap) if mishap else Path("mishap").unlink(missing_ok=True)
        codes, said = forked.run(self.recipe, [*self.overrides, f"output_dir={folder}"], self.ranks)
        assert codes == [code] * self.ranks, said
        return said

    def unbroken(self):
        """The run without any mishap. It is trained once for all tests with these settings."""
        settings = (self.recipe, self.ranks, *self.overrides)
        if settings not in _UNBROKEN:
            self.run(folder="whole")
            _UNBROKEN[settings] = Result(Path("whole").resolve())
        return _UNBROKEN[settings]

    def assert_ends_as_if_unbroken(self, from_step):
        assert f"Continuing from broken/checkpoints/checkpoint-{from_step}." in self.run()
        broken, whole = Result(Path("broken")), self.unbroken()
        assert_same_training(broken, whole, tolerance=1e-6)
        assert broken.summary["fast_path"] == whole.summary["fast_path"]
        assert not list(Path("broken").rglob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
@pytest.mark.parametrize("layout", ["single", "ddp", "fsdp", "zero3"])
def test_kills_in_a_step_in_a_save_and_at_the_end(layout, recipe, small_run):
    is_nf4 = layout != "zero3" and (recipe == "sft") != (layout == "ddp")
    settings = [f"parallel={layout}", "train.save_steps=2", *["quantization=nf4"] * is_nf4]
    runs = Runs(small_run, recipe, *settings, ranks=1 if layout == "single" else 2)
    runs.run("SIGKILL stepping 4", code=-signal.SIGKILL)
    assert "checkpoint-2." in runs.run("SIGKILL saving 6", code=-signal.SIGKILL)
    assert sorted(folder.name for folder in Path("broken/checkpoints").glob("checkpoint-*")) == [
        "checkpoint-2",
        "checkpoint-4",
    ]
    assert "checkpoint-4." in runs.run("SIGKILL publishing 8", code=-signal.SIGKILL)
    assert not Path("broken/model").exists()
    runs.assert_ends_as_if_unbroken(from_step=8)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("recipe", "ranks"), [("kto", 1), ("distill", 1), ("grpo", 2)])
def test_the_other_recipes_survive_a_kill(recipe, ranks, unpaired_run):
    runs = Runs(unpaired_run, recipe, "train.save_steps=2", "train.max_steps=5", ranks=ranks)
    runs.run("SIGKILL stepping 4", code=-signal.SIGKILL)
    runs.assert_ends_as_if_unbroken(from_step=2)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("name", "ranks", "step"), [("SIGTERM,SIGTERM", 2, 4), ("SIGUSR1", 1, 3), ("SIGINT", 1, 8)])
def test_a_signal_to_any_rank_saves_that_step(name, ranks, step, small_run):
    runs = Runs(small_run, "sft", "train.eval_strategy=epoch", ranks=ranks)
    assert "-m recipes.sft resume=broken" in runs.run(f"{name} stepping {step}", code=130)
    assert [Result(Path("broken")).summary[key] for key in ("status", "steps")] == ["interrupted", step]
    runs.assert_ends_as_if_unbroken(from_step=step)


def test_a_second_ctrl_c_ends_the_run_at_once(small_run):
    Runs(small_run, "sft").run("SIGINT,SIGINT stepping 2", code=130)
    assert Result(Path("broken")).summary["status"] == "interrupted"
    assert not list(Path("broken").glob("checkpoints/checkpoint-*"))


def test_a_full_disk_harms_no_earlier_checkpoint(small_run):
    runs = Runs(small_run, "sft", "train.save_steps=2", "train.save_total_limit=1")
    said = runs.run("full stepping 4", code=1)
    assert "cannot write in broken" in said
    assert "Traceback" not in said
    runs.assert_ends_as_if_unbroken(from_step=2)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("damage", ["cut", "flipped", "lost"])
def test_a_damaged_checkpoint_is_passed_over(damage, small_run):
    runs = Runs(small_run, "sft", "train.save_steps=2")
    runs.run("SIGKILL stepping 6", code=-signal.SIGKILL)
    file = Path("broken/checkpoints/checkpoint-4/optimizer.pt")
    content = file.read_bytes()
    file.unlink() if damage == "lost" else file.write_bytes(
        content[:999] + (damage == "flipped") * (b"?!" + content[1001:])
    )
    shutil.copytree("broken", "copy")
    assert "checkpoint-4 is passed over, since its optimizer.pt" in runs.run(folder="copy")
    runs.assert_ends_as_if_unbroken(from_step=2)
