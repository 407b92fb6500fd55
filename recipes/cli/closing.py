"""The lines after training: what was learnt, where it is, and what to type next."""

from __future__ import annotations

import math
import re
from pathlib import Path

from recipes.core.run import Recipe
from recipes.run_folder.curve import Curve, read_curve
from recipes.run_folder.folder import MODEL, REPORT
from recipes.run_folder.schema import Summary
from recipes.terminal.console import command_line, say

_COLOURS = {"learnt": "bold green", **dict.fromkeys(("overfitted", "unstable", "diverged", "damaged"), "bold red")}
_MOST_POINTS = 12
_OF_SAMPLES = re.compile(r"rewards/.+/mean|completions/clipped_ratio")
_IN_WORDS = {"completions/clipped_ratio": "share of replies cut short"}
_MUCH, _MUCH_DRIFT = 0.5, ". If it must still do other things too, train with train.retain=0.2"


def show_closing(recipe: Recipe, summary: Summary, folder: Path, *, suggests: bool) -> None:
    by_reward, verdict = "rewards" in recipe.own_keys, summary.verdict
    curve = read_curve(folder)
    _show_scores(summary, curve, by_reward=by_reward)
    _show_curve(curve, -1 if by_reward else 1)
    if (drift := summary.drift) is not None:
        advice = _MUCH_DRIFT * (drift > _MUCH and not summary.failure)
        say(f"Drift on general prompts, from the model that this run began with: {drift:.3f} nats a token{advice}")
    peaks = (f"{rank.peak_memory_gib:.2f}" for rank in summary.ranks)
    say(f"Peak memory{' by rank' if summary.world_size > 1 else ''}: {', '.join(peaks)} GiB")
    say(f"The model is in {folder / MODEL}")
    _show_steps(summary, curve)
    if suggests and (folder / REPORT).is_file():
        say(f"The report is {folder / REPORT}")
    if verdict:
        say(f"\n{verdict.text}", _COLOURS.get(verdict.kind, "bold"))
        for note in verdict.notes:
            say(f"note: {note}")
    if suggests:
        _suggest(recipe, summary, folder)


def _show_scores(summary: Summary, curve: Curve, *, by_reward: bool) -> None:
    """Print the held-out scores from before training, and those of the weights in model/."""
    before, after = summary.eval_before, summary.eval_after
    if not (before and after):
        say(f"Mean training loss: {_number(summary.train_loss)}. No rows were held out.", "bold")
        return
    if by_reward:
        for name in filter(_OF_SAMPLES.fullmatch, sorted(before.keys() & after.keys(), reverse=True)):
            figure = _IN_WORDS.get(name, name.removesuffix("/mean").replace("rewards/", "reward "))
            say(f"Held-out {figure}: {_number(before[name])} before, {_number(after[name])} after", "bold")
        return
    say(f"Held-out loss: {_change(before['loss'], after['loss'])}", "bold")
    if curve.has_right_answers and {0, summary.step_of_model} <= curve.sums.keys():
        first, last = curve.exact_match(0), curve.exact_match(summary.step_of_model)
        say(f"Held-out exact match: {first:.0%} before, {last:.0%} after", "bold")
    if "reward_accuracy" not in after:
        return
    if summary.margins_near_zero:
        say(f"Held-out reward margin: {after['reward_margin']:.4f}, too near zero to rank the pairs", "bold")
    else:
        accuracy, pairs = after["reward_accuracy"], summary.held_out_rows
        say(f"Held-out reward accuracy: {accuracy:.0%} of {pairs:,} pairs are ranked as labelled", "bold")


def _show_steps(summary: Summary, curve: Curve) -> None:
    step, best, last = summary.model_step, summary.best_step, summary.steps
    if step == last:
        say(f"It has the weights of step {step:,}, the last.")
    elif step:
        chosen_by = summary.chooser_of_model
        best_of = "the best that were kept" if summary.failure else "the best"
        say(f"It has the weights of step {step:,}, {best_of}: the {chosen_by} chose them. The scores above are theirs.")
        say(f"checkpoint=last takes those of step {last:,}.")
    if best and best != step:
        lead = "scored better"
        if curve.has_right_answers and curve.exact_match(best) > curve.exact_match(step or last):
            lead = f"had more exact matches, {curve.exact_match(best):.0%},"
        say(f"Those of step {best:,} {lead} on the held-out rows. checkpoint=best takes them.")


def _suggest(recipe: Recipe, summary: Summary, folder: Path) -> None:
    run, own = f"run={folder}", [f"recipe={recipe.file}"] * bool(recipe.file)
    commands = [summary.verdict.next if summary.verdict else None, command_line("chat", run)]
    if summary.eval_after:
        commands.append(command_line("evaluate", run, *own))
    if not summary.failure:
        commands.append(command_line("export", run))
    first, *others = dict.fromkeys(filter(None, commands))
    say("\nNext:")
    say(f"  {first}", "bold cyan")
    say("Or:")
    for command in others:
        say(f"  {command}", "cyan")
    if recipe.next_step and not summary.failure:
        command, words = recipe.next_step
        say(words)
        say("  " + command_line(command, f"model.name={folder}"), "cyan")


def _show_curve(curve: Curve, sign: int) -> None:
    if len(steps := sorted(curve.sums)) > 2:
        shown = sorted({*steps[:: math.ceil(len(steps) / _MOST_POINTS)], steps[-1], curve.best() or 0})
        say("  by step:  " + "  ".join(f"{step}: {sign * curve.loss(step) + 0:.3f}" for step in shown), "dim")


def _change(before: float | None, after: float | None) -> str:
    change = f" ({after / before - 1:+.1%})" if before and after else ""
    return f"{_number(before)} before, {_number(after)} after{change}"


def _number(value: float | None) -> str:
    return f"{math.nan if value is None else value:.4f}"
