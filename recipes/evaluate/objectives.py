"""What a run was trained towards, where its rows do not hold that: its rewards, or its teacher."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.config import reward_file
from recipes.core.errors import RunError, UserError, first_line
from recipes.core.rows import Row
from recipes.evaluate.intervals import Comparison, Sample
from recipes.inference.models import Models
from recipes.methods.rewards.calling import Attempt, reward_values
from recipes.methods.rewards.functions import Reward, find_rewards
from recipes.methods.teacher import Teacher
from recipes.models.hub import fetch_weights
from recipes.run_folder.finished_run import IF_TRUSTED, FinishedRun
from recipes.terminal.progress import report_progress
from recipes.training.drift import Anchor, anchors_of
from recipes.training.logit_pieces import logit_pieces


def rewards_to_give(run: FinishedRun, notes: list[str]) -> list[Reward]:
    """A user's reward is code, so one that the folder names runs only with consent."""
    named = run.record.rewards
    if skipped := [reward for reward in named if reward_file(reward) and not run.allows_code]:
        notes.append(f"a reward that is code is left out: {', '.join(skipped)}. {IF_TRUSTED}")
    return find_rewards([reward for reward in named if reward not in skipped])


def compare_rewards(
    rewards: Sequence[Reward], sides: Sequence[Sequence[Attempt]], errors: list[str], notes: list[str]
) -> Iterator[tuple[str, Comparison]]:
    for reward in rewards:
        try:
            each = zip(*(reward_values(reward, side) for side in sides), strict=True)
        except RunError as error:
            errors.append(str(error))
            continue
        if pairs := [(before, after) for before, after in each if not math.isnan(before + after)]:
            compared = Sample(range(len(pairs))).hits_or_numbers(f"reward {reward.name}", *zip(*pairs, strict=True))
            yield f"rewards/{reward.name}", compared
        elif sides[0]:
            notes.append(f"the reward {reward.name} applies to none of these rows")


def teachers_anchors(run: FinishedRun, models: Models, rows: Sequence[Row], notes: list[str]) -> list[Anchor]:
    """What it expects in each row's replies. Empty for a run that had none, or whose teacher is gone."""
    if run.record.teacher is None:
        return []
    if not rows:
        notes.append(
            "these rows have no replies to measure teacher_kl on. The run's held-out loss is on its own samples"
        )
        return []
    try:
        teacher = _teacher_of(run)
    except UserError as error:
        notes.append(f"the KL from the teacher is left out, since {first_line(error)}")
        return []
    report_progress("asking the teacher")
    with models.of_model(teacher.model, teacher.quantizer).using("tuned") as model:
        return anchors_of(logit_pieces(model, rows))


def _teacher_of(run: FinishedRun) -> Teacher:
    asked = {"model": run.model, "teacher": run.record.teacher, "force": True}
    teacher = Teacher.find(compose(DEFAULT_RECIPE, names_data=True).model_copy(update=asked))
    if teacher.model.digest != run.record.teacher_digest:
        raise UserError("its weights have changed")
    fetch_weights(teacher.model.name, teacher.model.revision)
    return teacher
