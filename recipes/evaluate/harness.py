"""`tasks=`: lm-evaluation-harness on each of the two models, compared document by document."""

from __future__ import annotations

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from recipes.core.config import expand_home
from recipes.core.errors import UserError, described, did_you_mean
from recipes.evaluate.intervals import Comparison, Estimate, Sample
from recipes.terminal.progress import report_progress

_CONSENT_VARIABLE = "HF_ALLOW_CODE_EVAL"  # which the metric of HumanEval and MBPP asks for
_RUNS_CODE = "the task {} runs the code that the models write, unconfined. If that is safe here, add allow_code=true."


@dataclass(frozen=True)
class TaskScore:
    """A model's score by one metric of one task."""

    value: float
    better: int  # 1 if more is better, and -1 if less is
    by_document: Sequence[float]  # empty if `value` is not the mean of the documents' values


class Harness:
    """The tasks that `tasks=` names, ready to be given to a model."""

    def __init__(self, named: str, rows: int, *, allows_code: bool) -> None:
        """Load the tasks' data, before any weights are loaded. `rows` limits each task, unless it is 0.

        `named` lists the harness's own tasks and YAML files of the user's, with commas between them.
        """
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise UserError("tasks= needs lm-evaluation-harness: pip install 'tunewright[harness]'") from None
        self._tasks = [expand_home(name.strip()) for name in named.strip("[]").split(",")]
        self._row_limit = rows or None
        self._allows_code = allows_code

        names = [name for name in self._tasks if not Path(name).is_file()]
        self._manager = TaskManager(include_defaults=bool(names))
        unknown = next((name for name in names if name not in self._manager.all_tasks), None)
        if unknown:
            hint = did_you_mean(unknown, self._manager.all_tasks)
            raise UserError(
                f"tasks={unknown} is neither a task of the harness nor a file.{hint} `lm-eval ls` lists them."
            )
        self._load_tasks(named)

    def run(self, model: Any, tokenizer: Any, name: str, batch_size: int) -> dict[str, TaskScore]:
        """Give a model the tasks, and return its scores by name. `name` stands for the model in the progress line.

        No chat template is used, since the harness's published figures have none.
        """
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        report_progress(f"giving the {name} model the harness's tasks")
        output = simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=batch_size, backend="causal"),
            tasks=self._tasks,
            limit=self._row_limit,
            task_manager=self._manager,
            bootstrap_iters=0,
            confirm_run_unsafe_code=self._allows_code,
        )
        return _read_scores(output)

    def _load_tasks(self, named: str) -> None:
        """Load the tasks. Raise `UserError` if one cannot be loaded, or would run generated code without consent."""
        if self._allows_code:
            os.environ[_CONSENT_VARIABLE] = "1"
        try:
            loaded = self._manager.load(self._tasks)["tasks"]
        except Exception as error:
            if _CONSENT_VARIABLE in str(error):
                raise UserError(_RUNS_CODE.format(named)) from None
            raise UserError(f"tasks={named} cannot be loaded: {described(error)}") from error

        for name, task in loaded.items():
            if getattr(task, "UNSAFE_CODE", False) and not self._allows_code:
                raise UserError(_RUNS_CODE.format(name))


def compare_tasks(base: Mapping[str, TaskScore], tuned: Mapping[str, TaskScore]) -> dict[str, Comparison]:
    """Compare two models' scores on the harness's tasks. Only a score that is a mean over documents gets intervals."""
    metrics = {}
    for name, after in tuned.items():
        before = base[name]
        count = len(after.by_document)
        if count and len(before.by_document) == count:
            documents = Sample(range(count))
            metrics[name] = documents.compare_hits_or_means(
                name, before.by_document, after.by_document, better=after.better
            )
        else:
            change = Estimate(after.value - before.value)
            metrics[name] = Comparison.of(name, "number", count, Estimate(before.value), Estimate(after.value), change)
    return metrics


def _read_scores(output: Mapping[str, Any]) -> dict[str, TaskScore]:
    """Return the scores in the harness's output, named `TASK/METRIC`, or `TASK/METRIC/FILTER` if there is a filter."""
    by_document = _values_by_document(output["samples"])
    scores = {}
    for task, results in output["results"].items():
        for key, value in results.items():  # a score's key is `METRIC,FILTER`
            if "," not in key or "_stderr" in key or not isinstance(value, Real):
                continue
            metric = key.partition(",")[0]
            higher_is_better = output["higher_is_better"].get(task, {}).get(metric, True)
            better = 1 if higher_is_better else -1
            name = key.removesuffix(",none").replace(",", "/")
            values = _numbers_if_their_mean(value, by_document[task, key])
            scores[f"{task}/{name}"] = TaskScore(float(value), better, values)
    return scores


def _values_by_document(samples: Mapping[str, Any]) -> defaultdict[tuple[str, str], list[Any]]:
    """Return each document's value in the harness's logged samples, by task and `METRIC,FILTER`."""
    values = defaultdict(list)
    for task, documents in samples.items():
        for document in sorted(documents, key=lambda document: document["doc_id"]):
            for metric in document["metrics"]:
                values[task, f"{metric},{document['filter']}"].append(document[metric])
    return values


def _numbers_if_their_mean(score: Any, values: Sequence[Any]) -> list[float]:
    """Return the documents' values if all are numbers and the task's score is their mean, or else an empty list."""
    if not values or not all(isinstance(value, Real) for value in values):
        return []
    numbers = [float(value) for value in values]
    if not math.isclose(statistics.fmean(numbers), score):
        return []
    return numbers
