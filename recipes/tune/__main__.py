"""Search for better settings within a budget, and say whether they beat the default ones.

Usage: python -m recipes.tune [recipe=NAME|FILE.py] dataset.path=FILE [the recipe's other arguments] [KEY=VALUE ...]

It searches the learning rate, the length of training, and the adapter's rank or DPO's beta. A value that you give for
one of these is where its search starts. The same command again continues the search.

  recipe=sft            or dpo, kto, distill, grpo, or a file of your own
  trials=14             the most trials to train; two ordinary runs follow them
  objective=auto        the held-out figure to seek, as in a sweep
  vary=auto             what is searched beside the rate and the length: adapter.r, train.beta or none
  default_trial=true    false leaves the default settings out, and with them the comparison
  validation_rows=auto  how many of the training rows are kept back to rank the trials
  output_dir=DIR        the search's folder; the winner's run is DIR/best
  json=true             print one JSON object
"""

from __future__ import annotations

import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from recipes.cli.tool import Option, number_or_auto, run_tool
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.config import RECIPES
from recipes.core.errors import Interrupted, RunError, UserError
from recipes.distributed.signals import STOP_SIGNALS
from recipes.report.ranking import rank_folder
from recipes.report.search import BEST_RUN, DEFAULT_RUN, SearchRecord, TestResult
from recipes.report.sweep import ranking_facts, show_ranking
from recipes.report.writing import warning_on_failure, write_report
from recipes.run_folder.folder import REPORT, has_runs
from recipes.terminal.console import say
from recipes.tune import display, halving
from recipes.tune.final import compare_on_test_rows, train_ordinary_run
from recipes.tune.folder import SearchFolder, claim_search_folder, default_folder
from recipes.tune.plan import SearchPlan, plan_search
from recipes.tune.request import Request, read_request
from recipes.tune.space import BETA, NO_KEY, RANK, Trial, searched_keys
from recipes.tune.trials import TrialRunner

_OPTIONS: dict[str, Option] = {
    "recipe": DEFAULT_RECIPE,
    "trials": 14,
    "vary": ("auto", RANK, BETA, NO_KEY),
    "default_trial": ("true", "false"),
    "validation_rows": "auto",
}


def tune(options: dict[str, str], arguments: list[str]) -> dict[str, Any]:
    """Carry out a search, show its result, and return the command's JSON."""
    if arguments and (arguments[0] in RECIPES or arguments[0].endswith(".py")) and "=" not in arguments[0]:
        raise UserError(f"{arguments[0]} is not of the form KEY=VALUE. Name the recipe as recipe={arguments[0]}.")
    budget = halving.Budget.of(int(options["trials"]), has_default=options["default_trial"] == "true")
    validation_rows = number_or_auto(options, "validation_rows")
    request = read_request(find_recipe(options["recipe"]), arguments)
    plan = plan_search(request, budget, options["vary"], validation_rows)

    path = Path(request.config.output_dir or default_folder(plan.default, plan.fingerprint))
    record = SearchRecord(
        fingerprint=plan.fingerprint,
        objective=str(plan.objective),
        validation_rows=len(plan.template.run.data.prompts.held_out),
        start=plan.space.settings(plan.space.start),
        default=plan.space.settings(plan.space.default) if budget.has_default else None,
    )
    with ExitStack() as stack:
        folder = stack.enter_context(claim_search_folder(path, record, fresh=request.config.fresh))
        if options["json"] == "true":
            stack.enter_context(display.ranks_printing_to_standard_error())
        display.show_opening(plan, request.given, path)
        try:
            _search(request, plan, folder)
        except (KeyboardInterrupt, Interrupted):
            raise Interrupted("interrupted. The same command, without fresh=true, continues the search.") from None
        finally:
            _show_trials(path)

    display.show_next_commands(request.recipe, folder.record, path)
    return {
        "ok": folder.record.test is not None and folder.record.test.winner is not None,
        "output_dir": str(path.resolve() / BEST_RUN),
        "report": str(path.resolve() / REPORT),
        **ranking_facts(rank_folder(path)),
    }


def _search(request: Request, plan: SearchPlan, folder: SearchFolder) -> None:
    """Train the trials and then the ordinary runs, and keep the results in the folder's record."""
    runner = TrialRunner(folder, plan.space, plan.template, plan.pool, plan.objective)
    winner = halving.search(plan.space, plan.budget, runner)
    if winner is None:
        raise RunError("every trial failed. Start from a lower train.learning_rate, or look at the trials' errors.")
    folder.update(winner=plan.space.settings(winner))
    folder.update(test=_test(request, plan, winner, folder.path))


def _test(request: Request, plan: SearchPlan, winner: Trial, path: Path) -> TestResult:
    """Train the winner on all the training rows, and the default settings too, and compare them on the test rows."""
    keys = searched_keys(plan.space.variant_key)
    default_has_won = plan.budget.has_default and winner == plan.space.default

    default = None
    if plan.budget.has_default and not default_has_won:
        display.show_heading("the default settings, on all training rows")
        config = request.run_config(without=keys, settings={})
        default = train_ordinary_run(request.recipe, config, {}, path / DEFAULT_RUN)

    settings = {}
    if not default_has_won:
        settings = plan.template.settings_to_repeat(plan.space.settings(winner))
    display.show_heading("the winner, on all training rows")
    config = request.run_config(without=keys, settings=settings)
    best = train_ordinary_run(request.recipe, config, settings, path / BEST_RUN)
    return compare_on_test_rows(plan.default, plan.objective, best, best if default_has_won else default)


def _show_trials(path: Path) -> None:
    """Print the table of the trials with what the search has found, and write its report, if any trial has begun."""
    if not has_runs(path):
        return
    ranking = rank_folder(path)
    display.show_heading("the trials, on the validation rows")
    show_ranking(ranking)
    with warning_on_failure(path / REPORT):
        write_report(path, ranking)
        say(f"The search's report is {path / REPORT}")


def main(argv: list[str]) -> int:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    return run_tool(tune, __doc__, _OPTIONS, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
