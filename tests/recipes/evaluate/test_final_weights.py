"""Which step's weights a run ends with, and what becomes of a run that ends far worse than it began."""

import json
import math
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from recipes import RunError, UserError
from recipes.evaluate.history import TrainingHistory
from recipes.evaluate.verdict import has_failed, judge
from recipes.run_folder.curve import Curve
from tests.support import forked
from tests.support.commands import answer, command, refusal
from tests.support.runs import PLAIN_DPO, Result, copy_as_unfinished, reference, train_here
from tests.support.tiny import WORDS, write_rows

OVERFIT = ["train.max_steps=40", "train.learning_rate=1e-2", "curve_points=9", "train.save_steps=20"]
OVERFIT += ["keep_optimizer=true"]


def history(losses, matches=None, chosen=None):
    """Scores at steps 0, 10, 20 and so on, of 12 groups of 10 rows that differ a little."""
    steps = range(0, 10 * len(losses), 10)

    def groups(value, step):
        return [10 * value * (1 + 0.02 * math.sin(group + step)) for group in range(12)]

    curve = Curve(
        weights=[10.0] * 12, sums={step: groups(loss, step) for step, loss in zip(steps, losses, strict=True)}
    )
    if matches:
        curve.rows = [10.0] * 12
        curve.exact_matches = {step: groups(share, step) for step, share in zip(steps, matches, strict=True)}
    if chosen:
        curve.chosen_losses = dict(zip(steps, chosen, strict=True))
    log = [{"step": step, "loss": 1 / step} for step in range(1, steps[-1] + 1)]
    return TrainingHistory(curve, range(12), log, steps[-1], 120, 3.0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("run", "kind", "best", "failed"),
    [
        pytest.param(history([2, 0.5, 0.7, 3]), "overfitted", 10, False, id="saved by its best point"),
        pytest.param(history([2, 2.2, 2.6, 3]), "overfitted", 0, True, id="never better than its start"),
        pytest.param(history([2, 2.1, 2.2]), "overfitted", 0, False, id="a little worse"),
        pytest.param(history([2, 0.5, 3], [0, 0.6, 0.8]), "learnt", None, False, id="more right at a higher loss"),
        pytest.param(history([2, 0.5, 0.4], [0, 0.8, 0.6]), "overfitted", 10, False, id="fewer right at a lower loss"),
        pytest.param(history([2, 0.5, 0.9], [0, 0.02, 0.05]), "overfitted", 10, False, id="free text"),
        pytest.param(history([0.7, 0.6, 0.4, 0.3], chosen=[1.3, 1.4, 1.8, 3]), "damaged", 10, True, id="damaged"),
        pytest.param(history([0.7, 0.5, 0.3], chosen=[1.3, 1.2, 1.1]), "still_learning", None, False, id="sound"),
    ],
)
def test_the_tasks_own_figure_chooses_the_weights(run, kind, best, failed):
    verdict = judge(run)
    assert (verdict.kind, next(iter(run.better_steps()), None)) == (kind, best)
    assert has_failed(run, verdict, model_step=10 if best is not None else run.steps) == failed


@pytest.mark.quick
def test_without_held_out_rows_the_training_steps_show_ruin():
    alone = TrainingHistory(Curve(), [], [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 9.0}], 2, 0, 1.0)
    assert judge(replace(alone, drift=0.01)).kind == "unclear"  # the second step's rows were harder
    assert judge(replace(alone, drift=5.0)).kind == "diverged"
    assert judge(replace(alone, training_damage=1.5)).kind == "damaged"


def curve_of(run):
    return {entry["step"]: entry["eval_loss"] for entry in run.metrics if "eval_loss" in entry}


def assert_has_its_best_weights(run):
    summary, curve = run.summary, curve_of(run)
    best = min(curve, key=curve.get)
    assert 0 < best < 20
    assert (summary["verdict"]["kind"], summary["verdict"]["failed"]) == ("overfitted", False)
    assert (summary["model_step"], summary["best_step"], summary["model_chosen_by"]) == (best, best, "held-out loss")
    assert summary["eval_after"]["loss"] == pytest.approx(curve[best], abs=1e-4)
    for asked, step in (([], best), (["checkpoint=last"], 40)):
        found = answer("evaluate", f"run={run.folder}", *asked, "generate=0")
        assert found["step"] == step
        assert found["metrics"]["loss"]["tuned"]["value"] == pytest.approx(curve[step], abs=1e-4)
        if not asked:
            assert found["metrics"]["drift"]["tuned"]["value"] == pytest.approx(summary["drift"], abs=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_an_overfitted_run_ends_with_its_best_weights_also_when_it_was_resumed(noise, adapter, capsys):
    run = train_here("sft", *noise, *OVERFIT, f"adapter={adapter}", "output_dir=run")
    printed, best = " ".join(capsys.readouterr().out.split()), run.summary["model_step"]
    assert_has_its_best_weights(run)
    assert f"weights of step {best}, the best: the held-out loss chose them" in printed
    assert "The held-out rows chose them" in Path("run/report.html").read_text()
    assert f"has: {best}, 20, 40." in refusal("chat", "run=run", "checkpoint=7", "prompt=a")

    copy_as_unfinished("run", "cut", without="checkpoint-40")
    resumed = train_here("sft", "resume=cut")
    assert "Continuing from cut/checkpoints/checkpoint-20" in capsys.readouterr().out
    assert resumed.summary["model_step"] == best
    torch.testing.assert_close(resumed.weights, run.weights, atol=0, rtol=0)


@pytest.mark.slow
def test_with_the_last_weights_asked_for_every_command_still_takes_the_best(noise):
    run = train_here("sft", *noise, *OVERFIT, "final_weights=last", "train.max_steps=20", "output_dir=run")
    curve = curve_of(run)
    best = min(curve, key=curve.get)
    assert (run.summary["model_step"], run.summary["best_step"], run.summary["model_chosen_by"]) == (20, best, None)
    assert "checkpoint=best" in run.summary["verdict"]["next"]
    kept = f"run/checkpoints/best-{best}"
    assert answer("evaluate", f"run={kept}", "generate=0")["step"] == best
    later = train_here("sft", *noise, f"model.name={kept}", "train.max_steps=1")
    assert later.summary["eval_before"]["loss"] == pytest.approx(curve[best], abs=1e-4)

    exported = answer("export", "run=run", "checkpoint=best")["to"]
    assert Path(exported).name == f"merged-{best}"
    same = answer("evaluate", "run=run", "checkpoint=best", f"against={exported}", "generate=0")["metrics"]
    assert [same["loss"]["change"]["value"], same["drift"]["tuned"]["value"]] == pytest.approx([0, 0], abs=1e-4)
    command("predict", "run=run", "checkpoint=best", noise[1], "to=out.jsonl", "max_new_tokens=8")
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    chat = ["run=run", f"prompt={first['prompt']}", "max_new_tokens=8"]
    assert first["prediction"] == answer("chat", *chat, "checkpoint=best")["reply"] != answer("chat", *chat)["reply"]


def test_a_best_point_within_noise_is_kept_beside_the_last_weights(noise):
    run = train_here("sft", *noise, "train.max_steps=14", "train.learning_rate=1e-2", "curve_points=13")
    curve = curve_of(run)
    best = min(curve, key=curve.get)
    assert (run.summary["model_step"], run.summary["best_step"]) == (14, best)
    assert [folder.name for folder in run.folder.glob("checkpoints/best-*")] == [f"best-{best}"]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(
    ("layout", "adapter"), [("ddp", "lora"), ("fsdp", "none"), ("zero2", "none"), ("zero3", "lora")]
)
def test_two_ranks_end_with_their_best_weights(noise, layout, adapter):
    settings = [*noise, *OVERFIT, f"adapter={adapter}"]
    codes, printed = forked.run("sft", [*settings, f"parallel={layout}", "output_dir=run"], 2)
    assert codes == [0, 0], printed
    two = Result(Path("run"))
    assert_has_its_best_weights(two)
    (kept,) = Path("run/checkpoints").glob("best-*/*.safetensors")
    torch.testing.assert_close(two.weights, load_file(kept), atol=0, rtol=0)
    assert two.summary["model_step"] == reference("sft", *settings).summary["model_step"]


def test_the_curves_exact_match_is_that_of_generated_replies(tiny_model):
    rows = [{"prompt": f"{WORDS[n % 3]} {n}", "completion": WORDS[3 + (n % 3 if n % 5 else n % 7)]} for n in range(90)]
    data = [f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", "dataset.eval_rows=40", "train.micro_batch_size=3"]
    run = train_here("sft", f"model.name={tiny_model}", *data, "train.max_steps=20", "train.learning_rate=1e-2")
    curve = Curve.model_validate_json((run.folder / "curve.json").read_text())
    found = answer("evaluate", f"run={run.folder}", "classes=false", "max_new_tokens=8")["metrics"]["exact_match"]
    assert 0.25 < found["tuned"]["value"] < 1
    assert curve.exact_match(run.summary["model_step"]) == pytest.approx(found["tuned"]["value"])


def test_a_diverged_run_exits_1_and_is_used_only_by_force(noise):
    settings = [*noise, "train.max_steps=4", "train.learning_rate=3", "adapter=none", "output_dir=run"]
    for _ in ("the run", "the same command again"):
        printed, error = command("sft", *settings, code=1)
        assert "Diverged" in printed
        assert "recipes.export" not in printed
        assert "ended far worse than it began" in error
    assert "not exported" in refusal("export", "run=run")
    assert "not served" in refusal("serve", "run=run", "port=0")
    with pytest.raises(UserError, match="not continued"):
        train_here("sft", *noise, "model.name=run")
    assert "this run failed" in command("chat", "run=run", "prompt=a", "max_new_tokens=1")[1]

    assert "this run failed" in "".join(command("export", "run=run", "to=forced", "force=true"))
    assert "The run that made it failed" in Path("forced/README.md").read_text()
    train_here("sft", *noise, "model.name=run", "force=true", "train.max_steps=1")
    _, _, _, *advised = shlex.split(Result(Path("run")).summary["verdict"]["next"])
    assert "train.learning_rate=0.0001" in advised
    assert "Held-out loss" in command("sft", *advised)[0]

    Path("run").rename("moved")
    assert "moved/config.yaml" in refusal("export", "run=moved")


def test_the_checkpoints_of_a_run_that_stopped_on_nan_are_used_only_by_force(noise):
    with pytest.raises(RunError, match="diverged"):
        train_here("sft", *noise, "train.learning_rate=1e30", "train.save_steps=1", "output_dir=run")
    assert "not exported" in refusal("export", "run=run", "checkpoint=last")
    with pytest.raises(UserError, match="not continued"):
        train_here("sft", *noise, f"model.name={next(Path('run/checkpoints').glob('checkpoint-*'))}")


@pytest.fixture(scope="module")
def polite(tiny_model, tmp_path_factory):
    """A model that knows the chosen replies, and pairs whose rejected reply differs only in its last word."""
    pairs = [
        {"prompt": f"#{n}", "chosen": "sun moon star cat", "rejected": f"sun moon star {WORDS[4 + n % 2]}"}
        for n in range(24)
    ]
    folder = tmp_path_factory.mktemp("polite")
    known = [{"prompt": f"@{n}", "completion": pairs[n][side]} for n in range(24) for side in ("chosen", "rejected")]
    data = f"dataset.path={write_rows(folder / 'known.jsonl', known)}"
    sft = reference(
        "sft", f"model.name={tiny_model}", data, "adapter=none", "train.learning_rate=5e-3", "train.max_steps=30"
    )
    return [f"model.name={sft.folder}", f"dataset.path={write_rows(folder / 'pairs.jsonl', pairs)}"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("held_out", ["dataset.eval_rows=8", "dataset.eval_fraction=0"])
def test_a_preference_run_that_loses_its_chosen_replies_is_damaged(polite, held_out):
    settings = [held_out, "train.max_steps=12", "train.learning_rate=1e-2", "train.beta=0.01", "output_dir=run"]
    with pytest.raises(RunError, match="damaged"):
        train_here("dpo", *polite, PLAIN_DPO, *settings)
    run = Result(Path("run"))
    assert run.losses[-1] < 0.9 * run.losses[0]
    assert run.summary["verdict"]["kind"] == "damaged"
    assert "loss_type=[sigmoid,sft]" in run.summary["verdict"]["next"]


def test_a_ranking_on_margins_near_zero_is_no_gain(polite, capsys):
    run = train_here("dpo", *polite, "dataset.eval_rows=12", "train.max_steps=2", "train.learning_rate=1e-6")
    assert run.summary["eval_after"]["reward_accuracy"] == 1
    assert run.summary["verdict"]["margins_near_zero"]
    assert "ranked as labelled" not in capsys.readouterr().out
    assert "Reward accuracy" not in (run.folder / "model" / "README.md").read_text()
    found = answer("evaluate", f"run={run.folder}", "generate=0")
    assert found["metrics"]["reward_accuracy"]["change"]["low"] > 0
    assert found["metrics"]["reward_accuracy"]["verdict"] == "within noise"
    assert any("margins are near zero" in note for note in found["notes"])


@pytest.mark.quick
def test_a_point_without_damage_is_kept_until_the_run_ends():
    assert history([0.7, 0.6, 0.4], chosen=[1.3, 1.4, 1.8]).curve.worth_keeping({10, 20}) == {10, 20}
