"""What a search prints: its opening panel, a line for each trial, and what to type next."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from recipes.cli.opening import Line, show_panel
from recipes.cli.sweep import describe_settings
from recipes.core.config import RATE
from recipes.core.errors import first_line
from recipes.core.run import Recipe, Run
from recipes.report.jobs import Job
from recipes.report.search import BEST_RUN, DEFAULT_RUN, SearchRecord
from recipes.report.tables import remarks
from recipes.run_folder.commands import command_on_run
from recipes.run_folder.objective import Objective
from recipes.terminal.console import STDERR, STDOUT, command_line, console, plain, say, warn
from recipes.tune.halving import ROUNDS
from recipes.tune.plan import SearchPlan


@contextmanager
def ranks_printing_to_standard_error() -> Iterator[None]:
    """Send standard output to standard error in this block, also for child processes, which `sys.stdout` misses."""
    original = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        yield
    finally:
        os.dup2(original, STDOUT)
        os.close(original)


def show_opening(plan: SearchPlan, given: Collection[str], folder: Path) -> None:
    """Print what the search will try and on which rows, and then any warnings about its devices and data."""
    show_panel(f"Tunewright {plan.default.recipe.name.upper()} search", _lines(plan, given, folder))
    for warning in _warnings(plan.default):
        warn(warning)


def show_round(number: int) -> None:
    show_heading(f"round {number} of {ROUNDS}")


def show_heading(text: str) -> None:
    console.rule(plain(text))


def show_trial(job: Job, objective: Objective, *, is_earlier: bool) -> None:
    """Print a trial's settings with its score, or with the reason why it has none."""
    score = job.counted_score(objective)
    if score is not None:
        result = f"{objective.show(score)} {remarks([job], objective)}".rstrip()
    elif job.error:
        result = f"failed. {first_line(job.error)}"
    else:
        result = f"no {objective.label}"
    if is_earlier:
        result += "  (from before)"
    say(f"{describe_settings(job.swept)}: {result}")


def show_next_commands(recipe: Recipe, record: SearchRecord, folder: Path) -> None:
    """Print where the runs are, and the commands to try on the winner's, or on the default's if that is better."""
    best = folder / BEST_RUN
    default = folder / DEFAULT_RUN
    say(f"The winner's run is in {best}")
    if record.test is None:
        return
    has_both = record.test.default is not None and record.test.outcome != "default_won"
    if has_both:
        say(f"The run of the default settings is in {default}")

    ranked = [best, default]
    if record.test.outcome in ("worse", "winner_failed"):
        if not has_both:
            return
        ranked.reverse()
    options = []
    if has_both and record.test.winner is not None:
        options.append(f"against={ranked[1]}")

    say("\nNext:")
    say(f"  {command_on_run('evaluate', recipe, ranked[0], *options)}", "bold cyan")
    say("Or:")
    for command in ("chat", "export"):
        say(f"  {command_line(command, f'run={ranked[0]}')}", "cyan")


def _lines(plan: SearchPlan, given: Collection[str], folder: Path) -> Iterator[Line]:
    """Yield the lines of the opening panel."""
    space = plan.space
    data = plan.template.run.data
    yield "model", plan.default.config.model.name, ""
    yield "data", data.described, ""
    counts = [len(data.prompts.train), len(data.prompts.held_out), len(plan.default.data.prompts.held_out)]
    yield "rows", "{:,} to train on, {:,} to choose the winner, {:,} to test it".format(*counts), ""
    yield "objective", plan.objective.label, ""

    for key, value in space.settings(space.start).items():
        origin = "as given" if key in given else "the default"
        yield key, f"from {value}", origin

    round_steps = [plan.template.steps_of({space.length_key: length}) for length in space.lengths]
    rounds = [f"{count} of {steps:,}" for count, steps in zip(plan.budget.rounds, round_steps, strict=True)]
    yield "trials", f"up to {rounds[0]} steps, then {rounds[1]}, then {rounds[2]}", ""
    if plan.budget.has_default:
        default_steps = plan.template.steps_of(space.values(space.default))
        yield "default's trial", f"{default_steps:,} steps at a rate of {space.values(space.default)[RATE]:g}", ""
    else:
        yield "default's trial", "left out", "as asked"

    placement = plan.default.plan.placement
    at_once = "one trial at a time"
    if plan.pool.most_at_once > 1:
        at_once = f"up to {plan.pool.most_at_once} trials at once"
    yield "devices", f"{placement.label}; {at_once}", placement.reason
    yield "output", str(folder), ""


def _warnings(run: Run) -> list[str]:
    return [*run.plan.placement.warnings, *run.data.warnings, *run.recipe.warn(run.config)]
