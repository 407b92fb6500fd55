"""Gives MLflow and W&B one run for one of ours, however often that is continued.

transformers' callbacks log to whichever run is open. Left to themselves they open a new one at each start, and
MLflow's opens yet another for the scores that come after the last step.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from recipes.core.errors import first_line
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import TRACKER_RUNS
from recipes.terminal.console import warn


@contextmanager
def tracker_runs(args: Any, folder: Path, *, is_continued: bool) -> Iterator[None]:
    """Open a run in each of these trackers that `train.report_to` names, unless the user's own code has opened one."""
    file = folder / TRACKER_RUNS
    ids = {}
    if is_continued and file.is_file():
        ids = json.loads(file.read_bytes())
    with ExitStack() as stack:
        for name, open_run in {"mlflow": _open_mlflow_run, "wandb": _open_wandb_run}.items():
            if name in args.report_to and args.process_index == 0:
                ids[name] = open_run(stack, args.run_name, ids.get(name))
                write_whole(file, json.dumps(ids))
        yield


def _open_mlflow_run(stack: ExitStack, name: str | None, earlier_id: str | None) -> str | None:
    """Continue or start an MLflow run that ends with `stack`, unless one is open, and return the id to keep."""
    import mlflow

    if mlflow.active_run() or "MLFLOW_RUN_ID" in os.environ:
        return earlier_id
    if earlier_id:
        try:
            stack.enter_context(mlflow.start_run(run_id=earlier_id))
        except mlflow.MlflowException as error:
            warn(f"MLflow cannot continue its run {earlier_id}, so it gets a new one: {first_line(error)}")
        else:
            os.environ["MLFLOW_MAX_LOG_PARAMS"] = "0"  # it has them, and refuses any that a continued run changes
            stack.callback(os.environ.pop, "MLFLOW_MAX_LOG_PARAMS")
            return earlier_id
    return stack.enter_context(mlflow.start_run(run_name=name)).info.run_id


def _open_wandb_run(stack: ExitStack, name: str | None, earlier_id: str | None) -> str | None:
    """Continue or start a W&B run that ends with `stack`, unless one is open, and return the id to keep."""
    import wandb

    if wandb.run:
        return earlier_id
    project = os.environ.get("WANDB_PROJECT", "huggingface")  # as transformers names it
    continuing = {"id": earlier_id, "resume": "allow"} if earlier_id else {}
    return stack.enter_context(wandb.init(project=project, name=name, **continuing)).id
