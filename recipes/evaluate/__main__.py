"""Score a run beside the model that it began from, or beside another run.

Usage: python -m recipes.evaluate run=DIR [dataset.path=FILE] [KEY=VALUE ...]

  run=DIR               or an adapter that plain PEFT made, as a folder or a hub id
  against=DIR           a run or a model to compare with, in place of the base model
  metric=FILE.py        your function of prompt, reply and reference; or FILE.py:NAME, or several with commas
  tasks=NAME,...        tasks of lm-evaluation-harness, or their YAML files; task_rows=N limits each
  dataset=, dataset.*   other rows than the run's held-out ones
  generate=100          how many prompts to generate replies to; or 0, or all
  max_new_tokens=N      by default twice the longest reference, and at least 64
  classes=auto          false lets both models answer freely where the run learnt a closed set of labels
  batch_size=auto       prompts that are answered at once: what a GPU holds, or else 16
  show=3                replies to print, the wrong ones first
  devices=, precision=  as in training; parallel=split spreads one model's layers over the GPUs
  checkpoint=best       or last, or a step; also of a run that has not finished
  base=DIR              where the base model or the earlier run is, if it has moved
  recipe=FILE           the recipe of your own that trained it
  allow_code=true       for a model's own code, the run's own recipe and rewards, and tasks that run generated code
  json=true             print one JSON object

The result is also kept in the run's evaluations/, and shown in its report.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from recipes.cli.tool import CLASSES_OPTION, DEVICE_KEYS, RUN_OPTIONS, Option, number_or_auto, run_tool
from recipes.config.compose import compose
from recipes.config.functions import find_function
from recipes.core.errors import UserError
from recipes.data.for_scoring import check_rows, names_rows, rows_to_score
from recipes.data.prepare import check_data
from recipes.evaluate.baseline import differences, fair_rows, find_rival
from recipes.evaluate.display import show_evaluation
from recipes.inference.loading import load_models
from recipes.report.writing import write_report
from recipes.run_folder.durable import write_whole
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.folder import EVALUATIONS, REPORT, short_name, to_json
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.run_folder.identity import digest_of, folder_name
from recipes.run_folder.opening import open_run
from recipes.run_folder.schema import FORMAT_VERSION
from recipes.terminal.console import say, show_error, warn
from recipes.terminal.progress import busy

_OPTIONS: dict[str, Option] = {**RUN_OPTIONS, "generate": "100", "max_new_tokens": 0, "batch_size": "auto"}
_OPTIONS |= {"show": 3, "recipe": "", "against": "", "metric": "", "tasks": "", "task_rows": 0, **CLASSES_OPTION}
_FIGURES = {"loss", "perplexity", "token_accuracy", "reward_accuracy", "reward_margin", "replies_ended", "drift"}
_FIGURES |= {"exact_match", "final_number_match", "accuracy", "macro_f1", "json_valid", "field_accuracy"}
_FIGURES |= {"tool_accuracy", "argument_accuracy", "teacher_kl", "reward", "ranking_accuracy"}
_ONE_SEED_EACH = "the intervals cover the choice of rows. Another train.seed would move each run a little too"


def evaluate(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    run, prompts, batch_size = open_run(options), _prompts(options["generate"]), number_or_auto(options, "batch_size")
    config = compose(recipe := run.trained_by(options["recipe"]), overrides, names_data=True)
    check_rows(run, config)
    if names_rows(config):
        check_data(config, has_table=False)

    rival = find_rival(run, options["against"], options["allow_code"]) if options["against"] else None
    own_metrics = _own_metrics(options["metric"])

    with busy("getting ready"):
        models, notes = load_models(run, config, with_base=True, may_replicate=True)

        from recipes.evaluate.comparison import compare
        from recipes.evaluate.examination import EvaluationOptions
        from recipes.evaluate.harness import Harness

        harness = (
            Harness(options["tasks"], int(options["task_rows"]), allows_code=run.allows_code)
            if options["tasks"]
            else None
        )
        data = rows_to_score(run, config, recipe.rows)
        is_the_runs_own = not (names_rows(config) or rival or run.record.rewards or run.record.teacher_digest)
        data, rival = fair_rows(run, rival, data, config) if rival else (data, None)
        as_sampled = run.record.max_completion_length if run.record.rewards else 0
        limits = int(options["max_new_tokens"]) or as_sampled, batch_size
        asking = EvaluationOptions(prompts, *limits, own_metrics, harness, takes_classes=options["classes"] == "auto")
        measured = compare(run, recipe, models, data, asking, rival)
    if is_the_runs_own and "loss" in measured["metrics"]:
        notes += _unlike_the_runs_own(run, measured["metrics"]["loss"]["tuned"]["value"])
    settings = differences(run, rival) if rival else {}
    notes += [_ONE_SEED_EACH] * bool(rival and isinstance(rival.source, FinishedRun))
    evaluation = {
        "format_version": FORMAT_VERSION,
        "ok": not measured["errors"],
        "run": str(run.folder.resolve()),
        "recipe": recipe.name,
        "step": run.summary.model_step,
        "base": rival.name if rival else run.model.name,
        "against": rival and rival.name,
        "differences": settings,
        "data": data.described,
        "rows": len(data.rows),
        "rows_seen": data.seen,
        **measured,
        "notes": [*measured["notes"], *data.notes, *notes],
    }
    if options["json"] == "false":
        show_evaluation(evaluation, int(options["show"]))
    if not isinstance(run, ForeignAdapter):
        more = [options[key] for key in ("against", "metric", "tasks") if options[key]]
        if not asking.takes_classes:
            more.append("classes=false")
        words = [*[f"step-{run.step}"] * bool(run.step), *[f"against-{short_name(options['against'])}"] * bool(rival)]
        _keep(run, folder_name(data.name, *words, digest=digest_of([data.rows, prompts, limits[0], *more])), evaluation)
    for error in measured["errors"]:
        show_error(f"{error}\nAll other figures stand.")
    return evaluation


def _own_metrics(named: str) -> dict[str, Callable[..., Any]]:
    """By the function's name, or by its file's too where another figure has that name."""
    metrics: dict[str, Callable[..., Any]] = {}
    for one in filter(None, map(str.strip, named.strip("[]").split(","))):
        name = getattr(function := find_function("metric", one), "__name__", "metric")
        metrics[one if name in {*_FIGURES, *metrics} else name] = function
    return metrics


def _prompts(asked: str) -> int | None:
    named = {"all": None, "true": None, "false": 0}
    if asked.lower() in named:
        return named[asked.lower()]
    if not (asked.isdecimal() and len(asked) < 19):
        raise UserError(f"generate={asked}: expected a number of prompts, 0 or all.")
    return int(asked)


def _unlike_the_runs_own(run: FinishedRun, loss: float) -> list[str]:
    own = run.summary.score_after("loss")
    if own is None or math.isclose(loss, own, rel_tol=0.01, abs_tol=1e-4):
        return []
    return [f"the run's own loss was {own:.4f}. Its kind of loss, a router, a plugin or the precision can explain that"]


def _keep(run: FinishedRun, name: str, evaluation: dict[str, Any]) -> None:
    try:
        (run.folder / EVALUATIONS).mkdir(exist_ok=True)
        write_whole(run.folder / EVALUATIONS / f"{name}.json", to_json(evaluation, indent=2) + "\n")
        write_report(run.folder)
        say(f"This is in {run.folder / REPORT} too.")
    except (OSError, UserError) as error:  # someone else's run may be read-only
        warn(f"this evaluation could not be added to the run's report: {error}")


if __name__ == "__main__":
    sys.exit(run_tool(evaluate, __doc__, _OPTIONS, sys.argv[1:], overrides=("dataset", *DEVICE_KEYS)))
