"""The lines after training: what was learnt, where the model is, and what to type next."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

from recipes.cli.worth import show_worth
from recipes.core.figures import MainFigure, ShownScore
from recipes.core.run import Recipe
from recipes.run_folder.commands import command_on_run
from recipes.run_folder.curve import Curve, read_curve
from recipes.run_folder.folder import MODEL, REPORT
from recipes.run_folder.schema import Accuracy, RunVerdict, Summary
from recipes.terminal.console import command_line, say

_VERDICT_STYLES = {
    "learnt": "bold green",
    "overfitted": "bold red",
    "unstable": "bold red",
    "diverged": "bold red",
    "damaged": "bold red",
}
_MOST_CURVE_POINTS = 12
_MUCH_DRIFT = 0.5  # in nats a token


def show_closing(recipe: Recipe, main_figure: MainFigure, summary: Summary, folder: Path, *, suggests: bool) -> None:
    """Print how the run in `folder` went: its scores, its memory, where its model is, and its verdict.

    With `suggests`, also print the path of the report and the commands to try next.
    """
    curve = read_curve(folder)

    _show_scores(summary, main_figure)
    _show_curve(curve, main_figure)
    _show_drift(summary)
    _show_peak_memory(summary)

    say(f"The model is in {folder / MODEL}")
    _show_step_of_model(summary)
    _show_better_step(summary, curve)
    if suggests and (folder / REPORT).is_file():
        say(f"The report is {folder / REPORT}")

    if summary.verdict:
        _show_verdict(summary.verdict)
    if summary.worth:
        show_worth(summary.worth)
    if suggests:
        _suggest_next_commands(recipe, summary, folder)


def _show_scores(summary: Summary, main_figure: MainFigure) -> None:
    """Print the held-out scores from before training and of the weights in model/, or else the training loss.

    The task's own figure comes first, where it has one.
    """
    before = summary.eval_before
    after = summary.eval_after
    if not before or not after:
        say(f"Mean training loss: {_format_score(summary.train_loss)}. No rows were held out.", "bold")
        return
    if main_figure.closing_scores:
        _show_matching_scores(main_figure.closing_scores, before, after)
        return

    if summary.accuracy:
        _show_accuracy(summary.accuracy)
    if "reward_accuracy" in after:  # only a run on preferences has this score
        _show_reward_accuracy(summary, after)
    say(f"Held-out loss: {_format_change(before['loss'], after['loss'])}", "bold")


def _show_accuracy(accuracy: Accuracy) -> None:
    right = f"{round(accuracy.after * accuracy.rows):,} of {accuracy.rows:,} replies are exactly right"
    say(f"Held-out accuracy: {accuracy.before:.0%} before, {accuracy.after:.0%} after ({right})", "bold")


def _show_reward_accuracy(summary: Summary, after: dict[str, float | None]) -> None:
    if summary.margins_near_zero:
        say(f"Held-out reward margin: {after['reward_margin']:.4f}, too near zero to rank the pairs", "bold")
    else:
        accuracy = after["reward_accuracy"]
        pair_count = summary.held_out_rows
        say(f"Held-out reward accuracy: {accuracy:.0%} of {pair_count:,} pairs are ranked as labelled", "bold")


def _show_matching_scores(
    shown_scores: Sequence[ShownScore], before: dict[str, float | None], after: dict[str, float | None]
) -> None:
    """Print each held-out score whose name matches one of `shown_scores`, before and after training."""
    for name in sorted(before.keys() & after.keys(), reverse=True):
        for shown in shown_scores:
            match = re.fullmatch(shown.pattern, name)
            if match:
                change = f"{_format_score(before[name])} before, {_format_score(after[name])} after"
                say(f"Held-out {match.expand(shown.label)}: {change}", "bold")


def _show_curve(curve: Curve, main_figure: MainFigure) -> None:
    """Print on one line the held-out main figure at evenly spaced steps, at the last step and at the best."""
    steps = sorted(curve.sums)
    if len(steps) <= 2:  # the scores before and after already say as much
        return

    stride = math.ceil(len(steps) / _MOST_CURVE_POINTS)
    best_step = curve.best() or 0
    shown_steps = sorted({*steps[::stride], steps[-1], best_step})

    points = []
    for step in shown_steps:
        score = main_figure.sign * curve.loss(step)
        points.append(f"{step}: {score + 0:.3f}")  # adding 0 turns -0.0 into 0.0
    say("  by step:  " + "  ".join(points), "dim")


def _show_drift(summary: Summary) -> None:
    """Print how far the model has drifted on general prompts, if that was measured, with advice if it is far."""
    if summary.drift is None:
        return

    line = f"Drift on general prompts, from the model that this run began with: {summary.drift:.3f} nats a token"
    if summary.drift > _MUCH_DRIFT and not summary.failure:
        line += ". If it must still do other things too, train with train.retain=0.2"
    say(line)


def _show_peak_memory(summary: Summary) -> None:
    heading = "Peak memory by rank" if summary.world_size > 1 else "Peak memory"
    peaks = ", ".join(f"{rank.peak_memory_gib:.2f}" for rank in summary.ranks)
    say(f"{heading}: {peaks} GiB")


def _show_step_of_model(summary: Summary) -> None:
    """Print which step's weights model/ holds and, unless that is the last step, what chose them."""
    step = summary.model_step
    if step == summary.steps:
        say(f"It has the weights of step {step:,}, the last.")
    elif step:
        standing = "the best that were kept" if summary.failure else "the best"
        say(
            f"It has the weights of step {step:,}, {standing}: the {summary.chooser_of_model} chose them. "
            "The scores above are for these weights."
        )
        say(f"checkpoint=last takes the weights of step {summary.steps:,}.")


def _show_better_step(summary: Summary, curve: Curve) -> None:
    """Tell the user if the weights of another step were kept and scored better than the weights in model/."""
    best_step = summary.best_step
    if not best_step or best_step == summary.model_step:
        return

    advantage = "scored better"
    if curve.has_right_answers and curve.exact_match(best_step) > curve.exact_match(summary.step_of_model):
        advantage = f"had more exact matches, {curve.exact_match(best_step):.0%},"
    say(f"The weights of step {best_step:,} {advantage} on the held-out rows. checkpoint=best takes them.")


def _show_verdict(verdict: RunVerdict) -> None:
    say(f"\n{verdict.text}", _VERDICT_STYLES.get(verdict.kind, "bold"))
    for note in verdict.notes:
        say(f"note: {note}")


def _suggest_next_commands(recipe: Recipe, summary: Summary, folder: Path) -> None:
    """Print the commands to try on the finished run, and then the recipe that usually follows this one."""
    first, *others = _next_commands(recipe, summary, folder)
    say("\nNext:")
    say(f"  {first}", "bold cyan")
    say("Or:")
    for command in others:
        say(f"  {command}", "cyan")

    if recipe.next_step and not summary.failure:
        next_recipe, invitation = recipe.next_step
        say(invitation)
        say("  " + command_line(next_recipe, f"model.name={folder}"), "cyan")


def _next_commands(recipe: Recipe, summary: Summary, folder: Path) -> list[str]:
    """Return the command lines worth trying on a finished run, each once, with the verdict's own suggestion first."""
    run_argument = f"run={folder}"
    commands = []
    if summary.verdict and summary.verdict.next:
        commands.append(summary.verdict.next)
    commands.append(command_line("chat", run_argument))

    if summary.eval_after:
        commands.append(command_on_run("evaluate", recipe, folder))
    if not summary.failure:
        commands.append(command_line("export", run_argument))

    return list(dict.fromkeys(commands))


def _format_change(before: float | None, after: float | None) -> str:
    """Return words such as `2.0000 before, 1.5000 after (-25.0%)`. The percentage needs two scores other than 0."""
    text = f"{_format_score(before)} before, {_format_score(after)} after"
    if before and after:
        text += f" ({after / before - 1:+.1%})"
    return text


def _format_score(score: float | None) -> str:
    """Return a score with four decimals, or `nan` for None, which in a summary means that it was not finite."""
    if score is None:
        return "nan"
    return f"{score:.4f}"
