"""What closes a run: the step whose weights it ends with, its verdict, and what to try next."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from recipes.core.defaults import LARGEST_HELD_OUT_SHARE
from recipes.core.margins import NO_GAIN, is_near_zero
from recipes.core.rows import Row
from recipes.core.run import Outcome, Run
from recipes.data.row_kinds.completions import learnt_ids
from recipes.evaluate.duplicates import near_duplicates
from recipes.evaluate.history import TrainingHistory
from recipes.evaluate.verdict import ENOUGH_ROWS, Verdict, has_failed, judge
from recipes.images.references import IMAGE_REFS
from recipes.planning.curve import scoring_order
from recipes.run_folder.curve import DAMAGE, Curve, read_curve
from recipes.run_folder.folder import BEST, checkpoint_steps, read_log
from recipes.run_folder.resume import command_to_repeat
from recipes.run_folder.schema import RunVerdict
from recipes.run_folder.summary import Conclusion, with_a_lower_rate
from recipes.terminal.console import command_line

_LONGER = 3
_ROWS_WANTED = 50
_MOST_COMPARED = 500


def final_step(run: Run, curve: Curve, steps: int, kept: Collection[int]) -> int:
    """The step whose weights go into model/: the best of those `kept`, if the last is worse beyond noise."""
    if run.config.final_weights == "last":
        return steps
    better = _history(run, curve, steps).better_steps()
    return next((step for step in better if step in kept), steps)


def conclude(run: Run, outcome: Outcome) -> Conclusion:
    """Judge a run that has taken its last step."""
    log, model_step = read_log(run.folder), outcome.model_step or outcome.steps
    history = _history(run, read_curve(run.folder), outcome.steps, log, outcome.drift)
    verdict = judge(history)
    margin = (outcome.eval_after or {}).get("reward_margin")
    has_no_margin = margin is not None and is_near_zero(margin, run.config.trainer_settings)
    notes = [*_about_duplicates(run), *_about_the_share(run, verdict)]
    if has_no_margin:
        notes.insert(0, NO_GAIN)
    best_step, failed = _best_step(run, history, model_step), has_failed(history, verdict, model_step)
    if failed and model_step != history.steps and history.curve.best({0, model_step}) == 0:
        notes.insert(0, f"the weights of step {model_step:,} are no better than those that the run began with")
    return Conclusion(
        model_chosen_by=_chosen_by(run, history, model_step),
        best_step=best_step,
        verdict=RunVerdict(
            kind=verdict.kind,
            text=verdict.text,
            failed=failed,
            margins_near_zero=has_no_margin,
            next=_after_a_failure(run, verdict) if failed else _next(run, history, verdict, model_step, best_step),
            notes=notes,
        ),
    )


def _history(
    run: Run, curve: Curve, steps: int, log: Sequence[Mapping[str, Any]] = (), drift: float | None = None
) -> TrainingHistory:
    prompts = run.data.prompts.held_out
    return TrainingHistory(
        curve=curve,
        prompts=prompts[:: scoring_order(len(prompts), run.config.train.batch_size).batch_size].tolist(),
        log=log,
        steps=steps,
        held_out_rows=len(prompts),
        epochs=steps / run.steps_per_epoch,
        by_reward=bool(run.config.rewards),
        drift=drift,
        training_damage=_training_damage(run, log),
    )


def _training_damage(run: Run, log: Sequence[Mapping[str, Any]]) -> float:
    """How far the chosen replies' loss had risen in the last tenth of the steps, in nats a token.

    A reward is beta times the gain in a reply's log-probability.
    """
    rewards = [entry["rewards/chosen"] for entry in log if entry.get("rewards/chosen") is not None]
    beta, kind, train = run.config.trainer_settings.get("beta"), run.recipe.rows, run.data.train
    if not (rewards and beta):
        return 0.0
    some = train.select(range(0, len(train), 1 + len(train) // _MOST_COMPARED))
    tokens = [len(learnt_ids(kind.sequences(row)[0])) for row in some if kind.shows_a_good_reply(row)]
    fall = rewards[0] - statistics.fmean(rewards[-max(1, len(rewards) // 10) :])
    return fall / beta / statistics.fmean(tokens or [1])


def _chosen_by(run: Run, history: TrainingHistory, model_step: int) -> str | None:
    """What chose the weights in model/, unless they are the last."""
    if model_step == history.steps:
        return None
    settings = run.config.trainer_settings
    if settings.get("load_best_model_at_end"):
        return f"held-out {(settings.get('metric_for_best_model') or 'loss').removeprefix('eval_')}"
    if history.curve.has_right_answers:
        return "held-out exact match"
    if history.curve.is_damaged(history.steps):
        return "held-out loss of the undamaged points"
    return f"held-out {history.figure}"


def _best_step(run: Run, history: TrainingHistory, model_step: int) -> int | None:
    """The kept point that is better than the last step, be that beyond noise or not."""
    kept = checkpoint_steps(run.folder, BEST)
    if model_step != history.steps and model_step in kept:
        return model_step
    best = history.curve.best({*kept, history.steps})
    if best == history.steps:
        return None
    return best


def _after_a_failure(run: Run, verdict: Verdict) -> str:
    """DPO's `sft` loss holds the chosen replies up. Any other failure gets a lower rate."""
    settings = run.config.trainer_settings
    losses = settings.get("loss_type")
    can_add_sft = isinstance(losses, list) and "sft" not in losses and not settings.get("loss_weights")
    if verdict.kind == "damaged" and can_add_sft:
        return command_to_repeat(run, f"train.loss_type=[{','.join(settings['loss_type'])},sft]")
    return with_a_lower_rate(run)


def _next(run: Run, history: TrainingHistory, verdict: Verdict, model_step: int, best_step: int | None) -> str:
    own = [f"recipe={run.recipe.file}"] * bool(run.recipe.file)
    better, has_last_weights = history.better_steps(), model_step == history.steps
    match verdict.kind:
        case "unstable":
            return with_a_lower_rate(run)
        case "overfitted" if has_last_weights and best_step in better:
            return command_line("evaluate", f"run={run.folder}", "checkpoint=best", *own)
        case "overfitted" if better[0] == 0:
            return with_a_lower_rate(run)
        case "overfitted" if has_last_weights:
            return command_to_repeat(run, f"train.max_steps={better[0]}")
        case "unclear" if verdict.lacks_rows and (more := _more_held_out(run)):
            return command_to_repeat(run, *more)
        case "unclear" if verdict.lacks_rows:
            return command_line("chat", f"run={run.folder}", "compare=true")
        case "still_learning" | "unclear" if not better and not _would_be_damaged(history):
            return command_to_repeat(run, f"train.max_steps={_LONGER * history.steps}")
    return command_line("evaluate", f"run={run.folder}", *own)


def _would_be_damaged(history: TrainingHistory) -> bool:
    """Whether the chosen replies are losing likelihood at a pace that a longer run could not afford."""
    losses = history.curve.chosen_losses
    return {0, history.steps} <= losses.keys() and _LONGER * (losses[history.steps] - losses[0]) >= DAMAGE


def _more_held_out(run: Run) -> list[str]:
    """The settings, if the run's own rows could spare enough to matter."""
    dataset, prompts = run.config.dataset, run.data.prompts
    held = len(prompts.held_out)
    wanted = min(_ROWS_WANTED, int(LARGEST_HELD_OUT_SHARE * (held + len(set(prompts.train[:1000].tolist())))))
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
