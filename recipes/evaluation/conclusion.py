"""What closes a run: its verdict, what to try next, and whether an earlier point's weights are worth keeping."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from recipes.core.rows import Row
from recipes.core.run import Outcome, Run
from recipes.evaluation.duplicates import near_duplicates
from recipes.evaluation.verdict import ENOUGH_ROWS, Course, Verdict, judge
from recipes.images.references import IMAGE_REFS
from recipes.planning.curve import scoring_order
from recipes.run_folder.checkpoint import release_held
from recipes.run_folder.curve import read_curve
from recipes.run_folder.folder import BEST, checkpoint_steps, keep_best, read_log
from recipes.run_folder.resume import command_to_repeat
from recipes.run_folder.summary import with_a_lower_rate
from recipes.terminal.console import command_line

_LONGER = 3
_ROWS_WANTED, _LARGEST_SHARE = 50, 0.2
_MOST_COMPARED = 500


def conclude(run: Run, outcome: Outcome) -> dict[str, Any]:
    """The summary's `verdict` and `best_step`."""
    batch_size, prompts = run.config.train.batch_size, run.data.prompts.held_out
    course = Course(
        curve=read_curve(run.folder),
        prompts=prompts[:: scoring_order(len(prompts), batch_size).batch_size].tolist(),
        log=read_log(run.folder),
        steps=outcome.steps,
        held_out_rows=len(prompts),
        epochs=outcome.steps / run.steps_per_epoch,
        by_reward=bool(run.config.rewards),
    )
    verdict = judge(course)
    is_all_lost = verdict.kind == "diverged" and not verdict.best_step
    saved = [] if is_all_lost else checkpoint_steps(run.folder, BEST)
    kept = next((step for step in saved if step in verdict.better_steps), None)
    keep_best(run.folder, kept)
    release_held(run.folder)
    told = {"kind": verdict.kind, "text": verdict.text, "next": _next(run, outcome, verdict, is_kept=bool(kept))}
    return {"best_step": kept, "verdict": told | {"notes": [*_about_duplicates(run), *_about_the_share(run, verdict)]}}


def _next(run: Run, outcome: Outcome, verdict: Verdict, *, is_kept: bool) -> str:
    own = [f"recipe={run.recipe.file}"] * bool(run.recipe.file)
    longer = f"train.max_steps={_LONGER * outcome.steps}"
    match verdict.kind:
        case "diverged":
            return with_a_lower_rate(run)
        case "overfitted" if is_kept:
            return command_line("evaluate", f"run={run.folder}", "checkpoint=best", *own)
        case "overfitted" if outcome.model_step == outcome.steps:
            best = verdict.best_step
            return command_to_repeat(run, f"train.max_steps={best}") if best else with_a_lower_rate(run)
        case "unclear" if verdict.lacks_rows and (more := _more_held_out(run)):
            return command_to_repeat(run, *more)
        case "unclear" if verdict.lacks_rows:
            return command_line("chat", f"run={run.folder}", "compare=true")
        case "still_learning" | "unclear" if verdict.best_step is None:
            return command_to_repeat(run, longer)
    return command_line("evaluate", f"run={run.folder}", *own)


def _more_held_out(run: Run) -> list[str]:
    """The settings, if the run's own rows could spare enough to matter."""
    dataset, prompts = run.config.dataset, run.data.prompts
    held = len(prompts.held_out)
    wanted = min(_ROWS_WANTED, int(_LARGEST_SHARE * (held + len(set(prompts.train[:1000].tolist())))))
    if dataset.eval_path or dataset.eval_split or held >= ENOUGH_ROWS or wanted < max(5, 1.5 * held):
        return []
    return [f"dataset.eval_rows={wanted}", *["dataset.eval_fraction=auto"] * (dataset.eval_fraction == 0)]


def _about_the_share(run: Run, verdict: Verdict) -> Iterator[str]:
    if (more := _more_held_out(run)) and run.data.held_out is not None:
        yield f"so few held-out rows show only a large change. These data can spare more: {' '.join(more)}"
    elif verdict.lacks_rows and not more:
        yield f"for a verdict, give {ENOUGH_ROWS} or more further rows as dataset.eval_path=FILE"


def _about_duplicates(run: Run) -> Iterator[str]:
    data = run.data
    if data.held_out is None or data.origins is None:
        return

    def ids(row: Row) -> list[int]:
        """Rows with the same words and other images are not alike."""
        return [] if row.get(IMAGE_REFS) else run.recipe.rows.sequences(row)[0]["input_ids"]

    held_out = list(map(ids, data.held_out.take(min(_MOST_COMPARED, len(data.held_out)))))
    found, looked_at = near_duplicates(held_out, map(ids, data.train))
    if found:
        among = f" among the first {looked_at:,}" * (looked_at < len(data.train))
        yield (
            f"{len(found):,} of {len(held_out):,} held-out rows nearly repeat a training row{among}, which flatters "
            f"the scores. The first is {data.origins.held_out[found[0]]['origin']}"
        )
