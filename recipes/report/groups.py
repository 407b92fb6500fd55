"""Puts the jobs that differ only in their seed into groups, and finds the settings that tell jobs or groups apart.

The recorded settings decide, and not the keys that were typed, since a user's own variable may set the seed.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from recipes.report.jobs import SEED, Job
from recipes.run_folder.objective import Objective

# Settings that name or describe a run, and change nothing in it.
_LABELS = re.compile(r"train\.(run_name|project|logging_dir|hub_model_id)|tags|notes|objective")
_SHARES_OF_ROWS = ("exact_match", "reward_accuracy")  # these change in steps of one held-out row


@dataclass(frozen=True, eq=False)
class Group:
    """Jobs that differ only in their seed, or in settings that follow from the seed."""

    jobs: list[Job]

    def setting(self, key: str) -> str | None:
        """Return the value that the group's jobs have for a setting, or None if none of them has one."""
        values = [job.setting(key) for job in self.jobs]
        return next((value for value in values if value is not None), None)

    def scores(self, objective: Objective) -> dict[str | None, float]:
        """Return the score of each seed that has one. A seed that ran twice counts once, with its mean."""
        by_seed = defaultdict(list)
        for job in self.jobs:
            score = job.counted_score(objective)
            if score is not None:
                by_seed[job.seed].append(score)
        return {seed: statistics.fmean(scores) for seed, scores in by_seed.items()}

    def mean(self, objective: Objective) -> float | None:
        scores = self.scores(objective)
        return statistics.fmean(scores.values()) if scores else None

    def resolution(self, objective: Objective) -> float:
        """Return the least step by which a job's score can change, or 0 if it can take any value."""
        if objective.name not in _SHARES_OF_ROWS:
            return 0.0
        summaries = [job.run.summary for job in self.jobs if job.run and job.run.summary]
        return max((1 / summary.held_out_rows for summary in summaries if summary.held_out_rows), default=0.0)


def keys_that_follow_the_seed(jobs: Sequence[Job]) -> set[str]:
    """Return `train.seed`, and each swept or recorded key whose value only follows the seed or names the job."""
    jobs = [job for job in jobs if job.seed is not None]
    swept_keys = {key for job in jobs for key in job.swept}
    keys = swept_keys.union(*(job.recorded for job in jobs))

    followers = {SEED}
    for key in keys:
        if _follows_the_seed([job for job in jobs if job.setting(key) is not None], key):
            followers.add(key)

    if _repeats_typed_settings(jobs, followers):
        followers.update(key for key in keys - swept_keys if _is_other_text_in_every_job(jobs, key))
    return followers


def _follows_the_seed(jobs: Sequence[Job], key: str) -> bool:
    """Return whether a setting changes with the seed, and with nothing else.

    That alone may be chance, as when two runs differ in their seed and their rank. So the setting must also be
    another seed by its name, or a text or a variable of the user's that has the seed in it, such as `out/seed-1`.
    """
    values_by_seed = defaultdict(set)
    for job in jobs:
        values_by_seed[job.seed].add(job.setting(key))
    if any(len(values) > 1 for values in values_by_seed.values()) or not _differ_in(jobs, key):
        return False
    if "seed" in key.rpartition(".")[2]:
        return True
    if any(isinstance(job.recorded.get(key), int | float) for job in jobs) and "." in key:
        return False

    # The text around the seed may have the same digits, as `llama-2/seed-2` has.
    texts = [(str(job.seed), job.setting(key) or "") for job in jobs]
    patterns = [text.replace(seed, "\0") for seed, text in texts]
    return any(all(pattern.replace("\0", seed) == text for seed, text in texts) for pattern in patterns)


def _repeats_typed_settings(jobs: Sequence[Job], followers: Collection[str]) -> bool:
    """Return whether a sweep was told to run the same settings with several seeds."""
    seeds = defaultdict(set)
    for job in jobs:
        if job.swept:
            seeds[_typed_settings(job, followers)].add(job.seed)
    return any(len(found) > 1 for found in seeds.values())


def _is_other_text_in_every_job(jobs: Sequence[Job], key: str) -> bool:
    """Return whether no two jobs share a setting's text, as with a path that has the job's number or time in it."""
    values = [job.recorded.get(key) for job in jobs]
    return all(isinstance(value, str) for value in values) and len(set(values)) == len(values)


def group_jobs(jobs: Sequence[Job], followers: Collection[str]) -> list[Group]:
    """Return the groups of these jobs. `followers` are the keys that do not count, as they follow the seed.

    A job that recorded no settings joins the group that has the values which were typed for it, if there is one.
    """
    by_identity: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        if job.recorded:
            by_identity[_identity(job, followers)].append(job)
    members = list(by_identity.values())

    for job in jobs:
        if job.recorded:
            continue
        matching = [group for group in members if _has_typed_settings_of(job, group[0], followers)]
        if matching:
            matching[0].append(job)
        else:
            members.append([job])
    return [Group(group) for group in members]


def _identity(job: Job, followers: Collection[str]) -> Hashable:
    """Return what the jobs of one group share: the recipe, the settings, and the rows, weights and code behind them."""
    if job.seed is None:
        return job
    settings = {key: str(value) for key, value in job.recorded.items() if key not in followers and not is_label(key)}
    sections_that_follow = {key.partition(".")[0] for key in followers}
    digests = {section: digest for section, digest in job.digests.items() if section not in sections_that_follow}
    return job.outline.recipe, frozenset(settings.items()), frozenset(digests.items())


def _typed_settings(job: Job, followers: Collection[str]) -> frozenset[tuple[str, str | None]]:
    return frozenset((key, job.setting(key)) for key in job.swept if key not in followers)


def _has_typed_settings_of(job: Job, other: Job, followers: Collection[str]) -> bool:
    """Return whether `other` has the values that a sweep gave to `job`, apart from the seed."""
    return bool(job.swept) and all(other.setting(key) == value for key, value in _typed_settings(job, followers))


def is_label(key: str) -> bool:
    """Return whether a setting only names or describes a run."""
    return bool(_LABELS.fullmatch(key))


def keys_of_jobs(jobs: Sequence[Job], followers: Collection[str]) -> list[str]:
    """Return the keys of the settings that differ between jobs: first the swept keys, and then any others.

    A swept group, such as `model`, stands for all of its keys, and a swept seed for what follows it.
    """
    jobs_with_config = [job for job in jobs if job.recorded]
    swept_keys = _swept_keys_to_show(jobs)
    differing = [key for key in swept_keys if _differ_in(jobs, key)]
    hidden = set(followers)
    if hidden.isdisjoint(differing):
        hidden.remove(SEED)

    for key in dict.fromkeys(key for job in jobs for key in job.recorded):
        is_covered = key in swept_keys or key.partition(".")[0] in swept_keys or key in hidden
        if not is_covered and not is_label(key) and _differ_in(jobs_with_config, key):
            differing.append(key)
    return differing


def _swept_keys_to_show(jobs: Sequence[Job]) -> list[str]:
    """Return the swept keys that every run has a value for, and those of the jobs that recorded no settings.

    A run does not record a variable of the user's unless it was swept. If only some runs have one, it is left out, and
    the settings that it set are shown instead.
    """
    keys = []
    for key in dict.fromkeys(key for job in jobs for key in job.swept):
        is_known_of_all = all(job.setting(key) is not None for job in jobs if job.recorded)
        tells_a_job_without_config = any(key in job.swept for job in jobs if not job.recorded)
        if is_known_of_all or tells_a_job_without_config:
            keys.append(key)
    return keys


def keys_of_groups(groups: Sequence[Group], job_keys: Sequence[str], followers: Collection[str]) -> list[str]:
    """Return those of the jobs' keys that have one value within each group, and differ between groups."""
    keys = []
    for key in job_keys:
        varies_within = any(len({job.setting(key) for job in group.jobs} - {None}) > 1 for group in groups)
        if key not in followers and not varies_within and _differ_in(groups, key):
            keys.append(key)
    return keys


def independent_keys(groups: Sequence[Group], keys: Sequence[str]) -> list[str]:
    """Return the keys that were swept, and then each other key that tells groups apart which no earlier key does.

    A setting that only follows from another, as the default learning rate does from the adapter, is left out.
    """
    swept_keys = {key for group in groups for job in group.jobs for key in job.swept}
    recorded = [group for group in groups if group.jobs[0].recorded]

    def distinct_count(by_keys: Sequence[str]) -> int:
        return len({tuple(group.setting(key) for key in by_keys) for group in recorded})

    chosen = [key for key in keys if key in swept_keys]
    for key in keys:
        if distinct_count([*chosen, key]) > distinct_count(chosen):
            chosen.append(key)
    return chosen


def describe(member: Job | Group, keys: Sequence[str]) -> str:
    """Return the values that a job or a group has for these keys, as overrides."""
    values = {key: member.setting(key) for key in keys}
    return " ".join(f"{key}={value}" for key, value in values.items() if value is not None)


def _differ_in(members: Sequence[Job | Group], key: str) -> bool:
    """Return whether any two of the jobs or groups have different values of a setting."""
    return len({member.setting(key) for member in members}) > 1
