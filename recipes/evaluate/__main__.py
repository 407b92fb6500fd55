"""Score a run beside the model that it began from and simple baselines, or beside another run.

Usage: python -m recipes.evaluate run=DIR [dataset.path=FILE] [KEY=VALUE ...]

  run=DIR               or an adapter that plain PEFT made, as a folder or a hub id
  against=DIR           a run or a model to compare with, in place of the base model
  metric=FILE.py        your function of prompt, reply and reference; or FILE.py:NAME, or several with commas
  tasks=NAME,...        tasks of lm-evaluation-harness, or their YAML files; task_rows=N limits each
  dataset=, dataset.*   other rows than the run's held-out ones
  baselines=auto        the commonest answer, TF-IDF and the prompted base model, unless against= is given; or false
  generate=auto         how many prompts to generate replies to: 100, or 500 for labels; or a number, or all
  max_new_tokens=N      by default twice the longest reference, and at least 64
  classes=auto          false lets both models answer freely where the run learnt a closed set of labels
  schema=auto           a JSON Schema file that replies must fit; auto is the shape that the run learnt, or false
  batch_size=auto       prompts that are answered at once: what a GPU holds, or else 16
  show=3                replies to print: the wrong ones first, or those that changed most
  devices=, precision=  as in training; parallel=split spreads one model's layers over the GPUs
  checkpoint=best       or last, or a step; also of a run that has not finished
  base=DIR              where the base model or the earlier run is, if it has moved
  recipe=FILE           the recipe of your own that trained it
  allow_code=true       for a model's own code, the run's own recipe and rewards, and tasks that run generated code
  json=true             print one JSON object

The result is also kept in the run's evaluations/, and shown in its report.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from recipes.cli.tool import CLASSES_OPTION, DEVICE_KEYS, RUN_OPTIONS, SCHEMA_OPTION, Option, number_or_auto, run_tool
from recipes.config.compose import compose
from recipes.config.functions import find_function
from recipes.core.errors import UserError
from recipes.core.run import Recipe
from recipes.data.for_scoring import ScoredRows, check_rows, command_names_rows, rows_to_score
from recipes.data.prepare import check_data
from recipes.data.rules_of_run import schema_of
from recipes.evaluate.against import OtherModel, differing_settings, fair_rows, find_other_model
from recipes.evaluate.display import show_evaluation
from recipes.inference.loading import load_models
from recipes.inference.schema_option import chosen_schema, names_a_file
from recipes.methods.components import EVALUATORS, find_evaluators
from recipes.planning.machine import inspect_machine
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

if TYPE_CHECKING:
    from recipes.evaluate.harness import Harness
    from recipes.evaluate.runner import EvaluationOptions, PromptCount
    from recipes.methods.evaluator import Evaluator

_OPTIONS: dict[str, Option] = {
    **RUN_OPTIONS,
    "generate": "auto",
    "baselines": ("auto", "false"),
    "max_new_tokens": 0,
    "batch_size": "auto",
    "show": 3,
    "recipe": "",
    "against": "",
    "metric": "",
    "tasks": "",
    "task_rows": 0,
    **CLASSES_OPTION,
    **SCHEMA_OPTION,
}
_BUILT_IN_FIGURES = (
    "loss",
    "perplexity",
    "token_accuracy",
    "reward_accuracy",
    "reward_margin",
    "ranking_accuracy",
    "replies_ended",
    "drift",
    "exact_match",
    "final_number_match",
    "accuracy",
    "macro_f1",
    "json_valid",
    "key_accuracy",
    "field_accuracy",
    "tool_accuracy",
    "argument_accuracy",
)
_MOST_DIGITS = 18  # of `generate=`
_ONE_SEED_EACH = "the intervals cover the choice of rows. Another train.seed would move each run a little too"


def evaluate(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    """Compare a run with its base model and the baselines. Show the result, save it, and return it as JSON values."""
    run = open_run(options)
    prompt_count = _parse_generate(options["generate"])
    batch_size = number_or_auto(options, "batch_size")
    schema = chosen_schema(options["schema"], run)
    recipe = run.trained_by(options["recipe"])
    config = compose(recipe, overrides, names_data=True)
    check_rows(run, config)
    if command_names_rows(config):
        check_data(config, has_table=False)

    other = None
    if options["against"]:
        other = find_other_model(run, options["against"], options["allow_code"])
    user_metrics = _find_user_metrics(options["metric"])

    machine = inspect_machine()  # before a model takes its memory
    evaluators = find_evaluators(run)
    left_out = [reason for evaluator in evaluators for reason in evaluator.left_out(generates=prompt_count != 0)]
    for reason in left_out:
        warn(reason)

    with busy("getting ready"):
        models, loading_notes = load_models(run, config, with_base=True, may_replicate=True)

        from recipes.evaluate.baselines.advice import with_advice
        from recipes.evaluate.baselines.caveats import CORRECTED_TOO, notes_on_choice, with_unchanged_replies
        from recipes.evaluate.comparison import compare
        from recipes.evaluate.runner import EvaluationOptions

        harness = _load_harness(options, run)
        data = rows_to_score(run, config, recipe.rows)
        if other:
            data, other = fair_rows(run, other, data, config)
        settings = EvaluationOptions(
            prompt_count=prompt_count,
            max_new_tokens=_max_new_tokens(int(options["max_new_tokens"]), evaluators),
            batch_size=batch_size,
            user_metrics=user_metrics,
            harness=harness,
            evaluators=evaluators,
            measures_baselines=options["baselines"] == "auto" and other is None,
            uses_classes=options["classes"] == "auto",
            schema=schema,
            schema_is_given=names_a_file(options["schema"]),
        )
        measured, worth = compare(run, recipe, models, data, settings, other)
        models.unload()

        evaluation = _as_json(run, recipe, data, other, measured)
        if worth:
            worth = with_unchanged_replies(worth, measured["changes"])
            evaluation["worth"] = with_advice(worth, run, recipe, data, machine).model_dump()

    evaluation["notes"] = [*left_out, *evaluation["notes"], *loading_notes]
    evaluation["notes"] += notes_on_choice(run, data, options["checkpoint"])
    if run.dataset.corrects_held_out_rows and not command_names_rows(config):
        evaluation["notes"].append(CORRECTED_TOO)
    repeats_the_runs_scoring = not (command_names_rows(config) or other or evaluators)
    if repeats_the_runs_scoring and "loss" in measured["metrics"]:
        evaluation["notes"] += _notes_on_another_loss(run, measured["metrics"]["loss"]["tuned"]["value"])
    if other and isinstance(other.source, FinishedRun):
        evaluation["notes"].append(_ONE_SEED_EACH)

    if options["json"] == "false":
        show_evaluation(evaluation, int(options["show"]))
    if not isinstance(run, ForeignAdapter):
        _save(run, _file_name(run, data, options, settings), evaluation)
    for error in measured["errors"]:
        show_error(f"{error}\nAll other figures stand.")
    return evaluation


def _parse_generate(value: str) -> PromptCount:
    """Return how many prompts `generate=` asks for."""
    if value.lower() == "auto":
        return "auto"
    if value.lower() in ("all", "true"):
        return "all"
    if value.lower() == "false":
        return 0
    if not value.isdecimal() or len(value) > _MOST_DIGITS:
        raise UserError(f"generate={value}: expected a number of prompts, 0 or all.")
    return int(value)


def _find_user_metrics(value: str) -> dict[str, Callable[..., Any]]:
    """Import the functions that `metric=` lists, and return them by the names of their figures.

    A figure is named after its function. If another figure has that name, it is named as the user wrote it.
    """
    reserved = set(_BUILT_IN_FIGURES)
    for evaluator in EVALUATORS:
        reserved.update(evaluator.figure_names)

    metrics: dict[str, Callable[..., Any]] = {}
    for part in value.strip("[]").split(","):
        as_written = part.strip()
        if not as_written:
            continue
        function = find_function("metric", as_written)
        name = getattr(function, "__name__", "metric")
        if name in reserved or name in metrics:
            name = as_written
        metrics[name] = function
    return metrics


def _load_harness(options: dict[str, str], run: FinishedRun) -> Harness | None:
    """Load the tasks of lm-evaluation-harness that `tasks=` names, if it names any."""
    from recipes.evaluate.harness import Harness

    if not options["tasks"]:
        return None
    return Harness(options["tasks"], int(options["task_rows"]), allows_code=run.allows_code)


def _max_new_tokens(asked: int, evaluators: list[Evaluator]) -> int:
    """Return the limit on a reply that the user or else an evaluator asks for, or 0 if none does."""
    if asked:
        return asked
    return max((evaluator.max_new_tokens for evaluator in evaluators), default=0)


def _as_json(
    run: FinishedRun, recipe: Recipe, data: ScoredRows, other: OtherModel | None, measured: dict[str, Any]
) -> dict[str, Any]:
    """Return the command's JSON object: what was compared on which rows, and then all that `compare` measured."""
    if other:
        base = other.name
        against = other.name
        differences = differing_settings(run, other)
    else:
        base = run.model.name
        against = None
        differences = {}

    return {
        "format_version": FORMAT_VERSION,
        "ok": not measured["errors"],
        "run": str(run.folder.resolve()),
        "recipe": recipe.name,
        "step": run.summary.model_step,
        "base": base,
        "against": against,
        "differences": differences,
        "data": data.described,
        "rows": len(data.rows),
        "rows_seen": data.seen,
        "worth": None,
        **measured,
        "notes": [*measured["notes"], *data.notes],
    }


def _notes_on_another_loss(run: FinishedRun, loss: float) -> list[str]:
    """Return a note if the loss that was just measured is over 1% away from the run's own on the same rows."""
    own = run.summary.score_after("loss")
    if own is None or math.isclose(loss, own, rel_tol=0.01, abs_tol=1e-4):
        return []
    return [f"the run's own loss was {own:.4f}. Its kind of loss, a router, a plugin or the precision can explain that"]


def _file_name(run: FinishedRun, data: ScoredRows, options: dict[str, str], settings: EvaluationOptions) -> str:
    """Return the evaluation's name in evaluations/. Only an evaluation with the same rows and options replaces it."""
    words = [data.name]
    if run.step:
        words.append(f"step-{run.step}")
    if options["against"]:
        words.append(f"against-{short_name(options['against'])}")

    identity: list[Any] = [data.rows, settings.prompt_count, settings.max_new_tokens]
    for key in ("against", "metric", "tasks"):
        if options[key]:
            identity.append(options[key])
    if options["baselines"] == "false":
        identity.append("baselines=false")
    if not settings.uses_classes:
        identity.append("classes=false")
    if settings.schema_is_given:
        identity.append(json.dumps(settings.schema))
    elif settings.schema != schema_of(run):
        identity.append("schema=false")
    return folder_name(*words, digest=digest_of(identity))


def _save(run: FinishedRun, name: str, evaluation: dict[str, Any]) -> None:
    """Write the evaluation into the run's folder and its report, or warn that this cannot be done."""
    try:
        (run.folder / EVALUATIONS).mkdir(exist_ok=True)
        write_whole(run.folder / EVALUATIONS / f"{name}.json", to_json(evaluation, indent=2) + "\n")
        write_report(run.folder)
        say(f"This is in {run.folder / REPORT} too.")
    except (OSError, UserError) as error:  # someone else's run may be read-only
        warn(f"this evaluation could not be added to the run's report: {error}")


if __name__ == "__main__":
    sys.exit(run_tool(evaluate, __doc__, _OPTIONS, sys.argv[1:], overrides=("dataset", *DEVICE_KEYS)))
