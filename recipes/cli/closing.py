"""The lines after training: what was learnt, where it is, and what to type next."""

from __future__ import annotations

import math
import re
from pathlib import Path

from recipes.core.run import Recipe, Summary
from recipes.run_folder.curve import read_curve
from recipes.run_folder.folder import BEST, MODEL, REPORT, checkpoint_folder
from recipes.terminal.console import command_line, say

_COLOURS = {"learnt": "bold green", "overfitted": "bold red", "diverged": "bold red"}
_MOST_POINTS = 12
_OF_SAMPLES = re.compile(r"rewards/.+/mean|completions/clipped_ratio")
_IN_WORDS = {"completions/clipped_ratio": "share of replies cut short"}
_MUCH, _MUCH_DRIFT = 0.5, ". If it must still do other things too, train with train.retain=0.2"


def show_closing(recipe: Recipe, summary: Summary, folder: Path, *, suggests: bool) -> None:
    before, after = summary["eval_before"], summary["eval_after"]
    by_reward, kind = "rewards" in recipe.own_keys, (summary.get("verdict") or {}).get("kind")
    if before and after and by_reward:
        for name in filter(_OF_SAMPLES.fullmatch, sorted(before.keys() & after.keys(), reverse=True)):
            figure = _IN_WORDS.get(name, name.removesuffix("/mean").replace("rewards/", "reward "))
            say(f"Held-out {figure}: {_number(before[name])} before, {_number(after[name])} after", "bold")
    elif before and after:
        say(f"Held-out loss: {_change(before['loss'], after['loss'])}", "bold")
        if "reward_accuracy" in after:
            accuracy, pairs = after["reward_accuracy"], summary["data"]["held_out_rows"]
            say(f"Held-out reward accuracy: {accuracy:.0%} of {pairs:,} pairs are ranked as labelled", "bold")
    else:
        say(f"Mean training loss: {_number(summary['train_loss'])}. No rows were held out.", "bold")
    _show_curve(folder, -1 if by_reward else 1)
    if (drift := summary.get("drift")) is not None:
        advice = _MUCH_DRIFT * (drift > _MUCH and kind != "diverged")
        say(f"Drift on general prompts, from the model that this run began with: {drift:.3f} nats a token{advice}")
    peaks = (f"{rank['peak_memory_gib']:.2f}" for rank in summary["ranks"])
    say(f"Peak memory{' by rank' if summary['world_size'] > 1 else ''}: {', '.join(peaks)} GiB")
    say(f"The model is in {folder / MODEL}")
    if step := summary.get("model_step"):
        say(f"It has the weights of step {step:,}" + (", the last." if step == summary["steps"] else ", the best."))
    if best := summary.get("best_step"):
        say(f"Those of step {best:,} were clearly better, and are kept in {checkpoint_folder(folder, best, BEST)}")
    if suggests and (folder / REPORT).is_file():
        say(f"The report is {folder / REPORT}")
    if verdict := summary.get("verdict"):
        say(f"\n{verdict['text']}", _COLOURS.get(verdict["kind"], "bold"))
        for note in verdict["notes"]:
            say(f"note: {note}")
    if suggests:
        _suggest(recipe, summary, folder)


def _suggest(recipe: Recipe, summary: Summary, folder: Path) -> None:
    verdict, run = (
        summary.get("verdict") or {},
        [f"run={folder}", *["checkpoint=best"] * bool(summary.get("best_step"))],
    )
    own = [f"recipe={recipe.file}"] * bool(recipe.file)
    uses = [command_line("chat", *run), *[command_line("evaluate", *run, *own)] * bool(summary["eval_after"])]
    is_spoilt = verdict.get("kind") in ("overfitted", "diverged") and summary["model_step"] == summary["steps"]
    uses += [command_line("export", *run)] * bool(summary.get("best_step") or not is_spoilt)
    first, *others = dict.fromkeys(filter(None, [verdict.get("next"), *uses]))
    say("\nNext:")
    say(f"  {first}", "bold cyan")
    say("Or:")
    for command in others:
        say(f"  {command}", "cyan")
    if recipe.next_step and (summary.get("best_step") or not is_spoilt):
        command, words = recipe.next_step
        say(words)
        result = checkpoint_folder(folder, best, BEST) if (best := summary.get("best_step")) else folder
        say("  " + command_line(command, f"model.name={result}"), "cyan")


def _show_curve(folder: Path, sign: int) -> None:
    curve = read_curve(folder)
    if len(steps := sorted(curve.sums)) > 2:
        shown = sorted({*steps[:: math.ceil(len(steps) / _MOST_POINTS)], steps[-1], curve.lowest() or 0})
        say("  by step:  " + "  ".join(f"{step}: {sign * curve.loss(step) + 0:.3f}" for step in shown), "dim")


def _change(before: float | None, after: float | None) -> str:
    change = f" ({after / before - 1:+.1%})" if before and after else ""
    return f"{_number(before)} before, {_number(after)} after{change}"


def _number(value: float | None) -> str:
    return f"{math.nan if value is None else value:.4f}"
