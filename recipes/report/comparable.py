"""Tells whether the scores of jobs measure the same thing, and so can be compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from recipes.report.jobs import Job
from recipes.run_folder.objective import Objective

# For each of our figures, the settings that change what it means.
_SETTINGS_THAT_SCALE = {
    "loss": (
        "train.beta",
        "train.loss_type",
        "train.loss_weights",
        "train.desirable_weight",
        "train.undesirable_weight",
        "train.reward_weights",
        "teacher.name",
        "teacher.replies",
        "rewards",
    ),
    "reward_margin": ("train.beta",),
    "reward": ("train.reward_weights", "rewards"),
}


@dataclass(frozen=True)
class Yardstick:
    """What a job's score depends on, apart from its model."""

    recipe: str
    rows: str | None  # a digest of the held-out rows, or else of all rows
    settings: tuple[tuple[str, str], ...]  # those that change what the figure means, with their values


def yardstick_of(job: Job, objective: Objective) -> Yardstick:
    """Return what a job's score was measured with. Only the scores of jobs with the same one can be compared."""
    rows = None
    if objective.is_held_out and job.run:
        rows = job.run.held_out_digest or job.outline.data_fingerprint
    keys = _SETTINGS_THAT_SCALE.get(objective.name, ())
    settings = tuple((key, str(job.recorded.get(key))) for key in keys)
    return Yardstick(job.outline.recipe, rows, settings)


def why_not_comparable(jobs: Sequence[Job], objective: Objective, followers: Collection[str]) -> list[str]:
    """Return a warning for each reason why the scores of these jobs cannot be compared.

    `followers` are the keys that follow the seed. If the data does, it is enough that each seed has the same rows.
    """
    scored = [job for job in jobs if job.score(objective) is not None]
    data_follows_the_seed = any(key.startswith("dataset.") for key in followers)
    batches = defaultdict(list)
    for job in scored:
        batches[job.seed if data_follows_the_seed else None].append(job)

    warnings: list[str | None] = []
    if objective.is_held_out:
        warnings.extend(_different_rows_warning(batch) for batch in batches.values())
    warnings.append(_different_meaning_warning(scored, objective))
    return [warning for warning in dict.fromkeys(warnings) if warning]


def _different_rows_warning(jobs: Sequence[Job]) -> str | None:
    """Return a warning if the jobs were not all scored on the same held-out tokens."""
    digests = {job.run.held_out_digest for job in jobs if job.run}
    verb = "were"
    if None in digests:  # a folder without an audit has only a digest of all its rows
        digests = {job.outline.data_fingerprint for job in jobs}
        verb = "may have been"

    if len(digests) <= 1:
        return None
    return (
        f"the jobs {verb} scored on different held-out rows or tokens, so their scores cannot be compared. "
        "Give all one dataset.eval_path, and the same tokenizer, template and max_length."
    )


def _different_meaning_warning(jobs: Sequence[Job], objective: Objective) -> str | None:
    """Return a warning if the jobs differ in their recipe, or in a setting that changes what the figure measures."""
    jobs = [job for job in jobs if job.recorded]
    differing = []
    if objective.is_held_out and len({job.outline.recipe for job in jobs}) > 1:
        differing.append("their recipe")
    for key in _SETTINGS_THAT_SCALE.get(objective.name, ()):
        if len({str(job.recorded.get(key)) for job in jobs}) > 1:
            differing.append(key)

    if not differing:
        return None
    figure = objective.name.replace("_", " ")
    return (
        f"the jobs differ in {differing[0]}, which changes what the {figure} means. "
        "Compare them by `evaluate against=`."
    )
