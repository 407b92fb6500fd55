"""`tasks=`: lm-evaluation-harness on each of the two models, compared document by document."""

from __future__ import annotations

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from recipes.core.config import expand_home
from recipes.core.errors import UserError, described, did_you_mean
from recipes.evaluate.intervals import Comparison, Estimate, Sample
from recipes.terminal.progress import report_progress

_CONSENT = "HF_ALLOW_CODE_EVAL"  # which the metric of HumanEval and MBPP asks for
_RUNS_CODE = "the task {} runs the code that the models write, unconfined. If that is safe here, add allow_code=true."


@dataclass(frozen=True)
class Figure:
    value: float
    better: int
    by_document: Sequence[float]  # empty if the figure is not their mean


class Harness:
    def __init__(self, named: str, rows: int, *, allows_code: bool) -> None:
        """Names of the harness's tasks, or YAML files of the user's own. Their data is loaded before any weights."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise UserError("tasks= needs lm-evaluation-harness: pip install 'tunewright[harness]'") from None
        self._tasks, self._rows = [expand_home(name.strip()) for name in named.strip("[]").split(",")], rows or None
        names = [name for name in self._tasks if not Path(name).is_file()]
        self._manager = TaskManager(include_defaults=bool(names))
        unknown = next((name for name in names if name not in self._manager.all_tasks), None)
        if unknown:
            hint = did_you_mean(unknown, self._manager.all_tasks)
            raise UserError(
                f"tasks={unknown} is neither a task of the harness nor a file.{hint} `lm-eval ls` lists them."
            )
        self._allows_code = allows_code
        if allows_code:
            os.environ[_CONSENT] = "1"
        try:
            loaded = self._manager.load(self._tasks)["tasks"]
        except Exception as error:
            if _CONSENT in str(error):
                raise UserError(_RUNS_CODE.format(named)) from None
            raise UserError(f"tasks={named} cannot be loaded: {described(error)}") from error
        for name, task in loaded.items():
            if getattr(task, "UNSAFE_CODE", False) and not allows_code:
                raise UserError(_RUNS_CODE.format(name))

    def run(self, model: Any, tokenizer: Any, name: str, batch_size: int) -> dict[str, Figure]:
        """Without a chat template, as the harness's published figures are."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        report_progress(f"giving the {name} model the harness's tasks")
        wrapped = HFLM(model, tokenizer=tokenizer, batch_size=batch_size, backend="causal")
        found = simple_evaluate(
            wrapped,
            tasks=self._tasks,
            limit=self._rows,
            task_manager=self._manager,
            bootstrap_iters=0,
            confirm_run_unsafe_code=self._allows_code,
        )
        values = defaultdict(list)
        for task, documents in found["samples"].items():
            for document in sorted(documents, key=lambda document: document["doc_id"]):
                for metric in document["metrics"]:
                    values[task, f"{metric},{document['filter']}"].append(document[metric])
        return {
            f"{task}/{key.removesuffix(',none').replace(',', '/')}": Figure(
                float(value),
                1 if found["higher_is_better"].get(task, {}).get(key.partition(",")[0], True) else -1,
                _if_their_mean(value, values[task, key]),
            )
            for task, results in found["results"].items()
            for key, value in results.items()
            if "," in key and "_stderr" not in key and isinstance(value, Real)
        }


def compare_tasks(base: dict[str, Figure], tuned: dict[str, Figure]) -> Iterator[tuple[str, Comparison]]:
    for name, after in tuned.items():
        before, count = base[name], len(after.by_document)
        if not count or len(before.by_document) != count:
            estimates = map(Estimate, (before.value, after.value, after.value - before.value))
            yield name, Comparison.of(name, "number", count, *estimates)
        else:
            sides = before.by_document, after.by_document
            yield name, Sample(range(count)).hits_or_numbers(name, *sides, better=after.better)


def _if_their_mean(value: Any, values: Sequence[Any]) -> list[float]:
    numbers = [float(one) for one in values if isinstance(one, Real)]
    return numbers if numbers and len(numbers) == len(values) and math.isclose(statistics.fmean(numbers), value) else []
