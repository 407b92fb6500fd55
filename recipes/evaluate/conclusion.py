"""What closes a run: the step whose weights it ends with, its verdict, and what to try next."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from recipes.core.defaults import LARGEST_HELD_OUT_SHARE
from recipes.core.figures import Obstacle
from recipes.core.margins import NO_GAIN, is_near_zero
from recipes.core.rows import Row
from recipes.core.run import Outcome, Run
from recipes.data.row_kinds.completions import learnt_ids
from recipes.evaluate.duplicates import near_duplicates
from recipes.evaluate.history import TrainingHistory
from recipes.evaluate.verdict import ENOUGH_ROWS, Verdict, has_failed, judge
from recipes.images.references import IMAGE_REFS
from recipes.planning.curve import scoring_order
from recipes.run_folder.commands import command_on_run
from recipes.run_folder.curve import DAMAGE, Curve, read_curve
from recipes.run_folder.folder import BEST, checkpoint_steps, read_log
from recipes.run_folder.resume import command_to_repeat
from recipes.run_folder.schema import RunVerdict
from recipes.run_folder.summary import Conclusion, command_with_a_lower_rate
from recipes.terminal.console import command_line

LONGER = 3  # times the steps, for a run that is still learning
_HELD_OUT_ROWS_WANTED = 50
_MOST_ROWS_READ = 500  # for a note or an estimate


def final_step(run: Run, curve: Curve, steps: int, kept: Collection[int]) -> int:
    """Return the step whose weights go into model/: the last, unless one of those `kept` is better beyond noise."""
    if run.config.final_weights == "last":
        return steps
    for step in _history(run, curve, steps).better_steps():
        if step in kept:
            return step
    return steps


def conclude(run: Run, outcome: Outcome) -> Conclusion:
    """Judge a run that has taken its last step, and return what its summary says of that."""
    model_step = outcome.model_step or outcome.steps
    history = _history(run, read_curve(run.folder), outcome.steps, read_log(run.folder), outcome.drift)
    verdict = judge(history)
    failed = has_failed(history, verdict, model_step)
    best_step = _best_step(run, history, model_step)
    obstacle = _find_obstacle(run, history)
    text = verdict.text
    if obstacle:
        text += f" {obstacle.cause}"

    margin = (outcome.eval_after or {}).get("reward_margin")
    has_no_margin = margin is not None and is_near_zero(margin, run.config.trainer_settings)

    notes = []
    if failed and model_step != history.steps and history.curve.best({0, model_step}) == 0:
        notes.append(f"the weights of step {model_step:,} are no better than those that the run began with")
    if has_no_margin:
        notes.append(NO_GAIN)
    if obstacle:
        notes += _notes_on_obstacle(obstacle, verdict)
    notes += _notes_on_duplicates(run)
    notes += _notes_on_few_held_out_rows(run, verdict)

    if failed:
        next_command = _command_after_failure(run, verdict)
    elif obstacle and verdict.kind == "unclear":
        next_command = _command_past_obstacle(run, obstacle)
    else:
        next_command = _next_command(run, history, verdict, model_step, best_step)

    return Conclusion(
        model_chosen_by=_what_chose_the_model(run, history, model_step),
        best_step=best_step,
        verdict=RunVerdict(
            kind=verdict.kind,
            text=text,
            failed=failed,
            margins_near_zero=has_no_margin,
            next=next_command,
            notes=notes,
        ),
    )


def _history(
    run: Run, curve: Curve, steps: int, log: Sequence[Mapping[str, Any]] = (), drift: float | None = None
) -> TrainingHistory:
    """Gather what a run is judged by after `steps` steps."""
    prompts = run.data.prompts.held_out
    group_size = scoring_order(len(prompts), run.config.train.batch_size).batch_size
    return TrainingHistory(
        curve=curve,
        prompts=prompts[::group_size].tolist(),
        log=log,
        steps=steps,
        held_out_rows=len(prompts),
        epochs=steps / run.steps_per_epoch,
        main_figure=run.config.main_figure,
        drift=drift,
        training_damage=_training_damage(run, log),
        has_exact_replies=run.data.has_exact_replies,
    )


def _find_obstacle(run: Run, history: TrainingHistory) -> Obstacle | None:
    """Return the first obstacle to learning that one of the run's components finds in its log, or None."""
    for component in run.components:
        obstacle = component.obstacle(run, history.log)
        if obstacle:
            return obstacle
    return None


def _training_damage(run: Run, log: Sequence[Mapping[str, Any]]) -> float:
    """Return how far a preference run's loss on its chosen replies had risen in the last tenth of the steps.

    The result is in nats a token, and is 0 for other runs. It comes from the implicit rewards in the log, each of which
    is beta times the gain in a reply's log-probability.
    """
    of_chosen = [entry["rewards/chosen"] for entry in log if entry.get("rewards/chosen") is not None]
    beta = run.config.trainer_settings.get("beta")
    if not (of_chosen and beta):
        return 0.0

    kind = run.recipe.rows
    train = run.data.train
    some_rows = train.select(range(0, len(train), 1 + len(train) // _MOST_ROWS_READ))
    reply_lengths = [len(learnt_ids(kind.sequences(row)[0])) for row in some_rows if kind.shows_a_good_reply(row)]

    last_tenth = of_chosen[-max(1, len(of_chosen) // 10) :]
    fall = of_chosen[0] - statistics.fmean(last_tenth)
    return fall / beta / statistics.fmean(reply_lengths or [1])


def _what_chose_the_model(run: Run, history: TrainingHistory, model_step: int) -> str | None:
    """Return the name of the score that chose the weights in model/, or None if they are the last."""
    if model_step == history.steps:
        return None
    settings = run.config.trainer_settings
    if settings.get("load_best_model_at_end"):
        metric = settings.get("metric_for_best_model") or "loss"
        return f"held-out {metric.removeprefix('eval_')}"
    if history.curve.has_right_answers:
        return "held-out exact match"
    if history.curve.is_damaged(history.steps):
        return "held-out loss of the undamaged points"
    return f"held-out {history.main_figure.name}"


def _best_step(run: Run, history: TrainingHistory, model_step: int) -> int | None:
    """Return the step of a kept checkpoint that scored better than the last step, even within noise, or else None."""
    kept = checkpoint_steps(run.folder, BEST)
    if model_step != history.steps and model_step in kept:
        return model_step
    best = history.curve.best({*kept, history.steps})
    if best == history.steps:
        return None
    return best


def _command_after_failure(run: Run, verdict: Verdict) -> str:
    """Return the command that repeats a failed run with a lower rate, or a damaged DPO run with the `sft` loss added.

    That loss holds the chosen replies' likelihood up.
    """
    settings = run.config.trainer_settings
    losses = settings.get("loss_type")
    can_add_sft = isinstance(losses, list) and "sft" not in losses and not settings.get("loss_weights")
    if verdict.kind == "damaged" and can_add_sft:
        return command_to_repeat(run, f"train.loss_type=[{','.join(settings['loss_type'])},sft]")
    return command_with_a_lower_rate(run)


def _command_past_obstacle(run: Run, obstacle: Obstacle) -> str:
    """Return the command that repeats the run with the settings that help, or that shows its replies if none do."""
    if obstacle.overrides:
        return command_to_repeat(run, *obstacle.overrides)
    return _compare_in_chat(run)


def _next_command(run: Run, history: TrainingHistory, verdict: Verdict, model_step: int, best_step: int | None) -> str:
    """Return the command to suggest after a run that has not failed. With nothing to improve, that is `evaluate`."""
    if verdict.kind == "unstable":
        return command_with_a_lower_rate(run)
    if verdict.kind == "overfitted":
        return _command_after_overfitting(run, history, model_step, best_step)

    if verdict.kind == "unclear" and verdict.lacks_rows:
        settings = _settings_to_hold_out_more(run)
        if settings:
            return command_to_repeat(run, *settings)
        return _compare_in_chat(run)

    may_learn_more = verdict.kind in ("still_learning", "unclear") and not history.better_steps()
    if may_learn_more and not _would_be_damaged_if_longer(history):
        return command_to_repeat(run, f"train.max_steps={LONGER * history.steps}")
    return command_on_run("evaluate", run.recipe, run.folder)


def _command_after_overfitting(run: Run, history: TrainingHistory, model_step: int, best_step: int | None) -> str:
    """Return a command that evaluates an overfitted run's best weights, or that repeats the run if none were kept."""
    better_steps = history.better_steps()
    has_last_weights = model_step == history.steps
    if has_last_weights and best_step in better_steps:
        return command_on_run("evaluate", run.recipe, run.folder, "checkpoint=best")
    if better_steps[0] == 0:
        return command_with_a_lower_rate(run)
    if has_last_weights:
        return command_to_repeat(run, f"train.max_steps={better_steps[0]}")
    return command_on_run("evaluate", run.recipe, run.folder)


def _compare_in_chat(run: Run) -> str:
    """Return the command that shows the run's replies beside its base model's, which needs no held-out rows."""
    return command_line("chat", f"run={run.folder}", "compare=true")


def _would_be_damaged_if_longer(history: TrainingHistory) -> bool:
    """Return whether the chosen replies are losing likelihood at a pace that a longer run could not afford."""
    losses = history.curve.chosen_losses
    if 0 not in losses or history.steps not in losses:
        return False
    return LONGER * (losses[history.steps] - losses[0]) >= DAMAGE


def _settings_to_hold_out_more(run: Run) -> list[str]:
    """Return the overrides that hold out more rows, if the run has too few and its data can spare enough to matter."""
    dataset = run.config.dataset
    prompts = run.data.prompts
    held_out_rows = len(prompts.held_out)
    if dataset.eval_path or dataset.eval_split or held_out_rows >= ENOUGH_ROWS:
        return []

    prompt_count = held_out_rows + len(set(prompts.train[:1000].tolist()))
    can_spare = int(LARGEST_HELD_OUT_SHARE * prompt_count)
    wanted = min(_HELD_OUT_ROWS_WANTED, can_spare)
    if wanted < max(5, 1.5 * held_out_rows):
        return []

    settings = [f"dataset.eval_rows={wanted}"]
    if dataset.eval_fraction == 0:
        settings.append("dataset.eval_fraction=auto")
    return settings


def _notes_on_obstacle(obstacle: Obstacle, verdict: Verdict) -> list[str]:
    """Return the advice on an obstacle, or its settings if the run changed even so and the next command lacks them."""
    if verdict.kind == "unclear" and obstacle.advice:
        return [obstacle.advice]
    if verdict.kind != "unclear" and obstacle.overrides:
        return [f"more of the training would count with {' '.join(obstacle.overrides)}"]
    return []


def _notes_on_few_held_out_rows(run: Run, verdict: Verdict) -> list[str]:
    """Return a note on how to get more held-out rows, if the run had too few: from its own data, or from a file."""
    settings = _settings_to_hold_out_more(run)
    if settings and run.data.held_out is not None:
        return [f"so few held-out rows show only a large change. These data can spare more: {' '.join(settings)}"]
    if verdict.lacks_rows and not settings:
        return [f"for a verdict, give {ENOUGH_ROWS} or more further rows as dataset.eval_path=FILE"]
    held_out_rows = len(run.data.prompts.held_out)
    if 0 < held_out_rows < ENOUGH_ROWS and verdict.kind in ("learnt", "still_learning"):
        return [f"{held_out_rows} held-out rows are enough to show a change this large, but give its size only roughly"]
    return []


def _notes_on_duplicates(run: Run) -> list[str]:
    """Return a note if any held-out rows nearly repeat a training row."""
    data = run.data
    if data.held_out is None or data.origins is None:
        return []

    def tokens_to_compare(row: Row) -> list[int]:
        if row.get(IMAGE_REFS):  # rows with the same words and other images are not alike
            return []
        return run.recipe.rows.sequences(row)[0]["input_ids"]

    held_out = [tokens_to_compare(row) for row in data.held_out.take(min(_MOST_ROWS_READ, len(data.held_out)))]
    duplicates, training_rows_read = near_duplicates(held_out, (tokens_to_compare(row) for row in data.train))
    if not duplicates:
        return []

    note = f"{len(duplicates):,} of {len(held_out):,} held-out rows nearly repeat a training row"
    if training_rows_read < len(data.train):
        note += f" among the first {training_rows_read:,}"
    first_origin = data.origins.held_out[duplicates[0]]["origin"]
    return [f"{note}, which flatters the scores. The first is {first_origin}"]
