"""`train.report_to`, as TensorBoard, MLflow and W&B receive it."""

import json
from pathlib import Path

import pytest

from recipes.core.errors import Interrupted
from tests.support.runs import plugin, python, train_here


@pytest.mark.parametrize(("recipe", "value"), [("sft", "tensorboard"), ("dpo", "[tensorboard]")])
def test_tensorboard_gets_every_logged_figure_under_trls_names(recipe, value, small_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train_here(recipe, *small_run[recipe], f"train.report_to={value}")

    (folder,) = (result.folder / "checkpoints" / "runs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    names = {name for entry in result.metrics for name in entry} - {"step", "epoch"}
    assert {"loss", "eval_loss", "learning_rate"} < names
    for name in names:
        tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
        logged = {entry["step"]: entry[name] for entry in result.metrics if name in entry}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(logged, rel=1e-6), tag


def test_a_run_that_is_continued_is_one_run_in_mlflow(small_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"file://{tmp_path}/tracked")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    settings = [*small_run["sft"], "train.report_to=mlflow", "output_dir=run", *plugin("Mishap")]
    Path("mishap").write_text("SIGUSR1 stepping 2")
    with pytest.raises(Interrupted):
        train_here("sft", *settings)
    result = train_here("sft", *settings)

    mlflow.flush_async_logging()
    (run,) = (client := mlflow.MlflowClient()).search_runs(["0"])
    losses = {one.step: one.value for one in client.get_metric_history(run.info.run_id, "loss")}
    assert (run.info.status, losses) == ("FINISHED", dict(enumerate(result.losses, 1)))
    assert run.data.metrics["eval_loss"] == result.summary["eval_after"]["loss"]


@pytest.mark.slow
@pytest.mark.processes
def test_a_run_that_is_continued_keeps_its_id_in_wandb(small_run):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": "."}
    arguments = ["-m", "recipes.sft", *small_run["sft"], "train.report_to=wandb", "output_dir=run", *plugin("Mishap")]
    Path("mishap").write_text("SIGUSR1 stepping 2")
    python(*arguments, env=offline, code=130)
    python(*arguments, env=offline)
    ids = [folder.name.rpartition("-")[2] for folder in Path("wandb").glob("offline-run-*")]
    assert ids == [json.loads(Path("run/trackers.json").read_text())["wandb"]] * 2
