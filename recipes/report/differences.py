"""Finds what differs between runs: their settings, their data, their libraries, and the code that they came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from recipes.report.jobs import Job

NOT_SET = "not set"
_SHORT_COMMIT = 12
_DIGEST_NAMES = {
    "model": "digest of the model's weights",
    "teacher": "digest of the teacher",
    "rewards": "digest of the rewards",
    "recipe_code": "digest of the recipe's code",
    "plugins": "digest of the plugins' code",
}


@dataclass(frozen=True)
class Variation:
    """Something that is not the same in all runs."""

    name: str
    jobs_by_value: dict[str, list[Job]]  # the commonest value first


def find_differences(jobs: Sequence[Job]) -> dict[str, list[Variation]]:
    """Return what differs between the runs, under `settings`, `data`, `versions` and `source`."""
    jobs = [job for job in jobs if job.recorded]
    return {
        "settings": _differing_settings(jobs),
        "data": _variations(jobs, _data_facts),
        "versions": _variations(jobs, _versions),
        "source": _variations(jobs, _source_facts),
    }


def format_setting(value: Any) -> str:
    """Return the value of a setting as it would be typed on the command line, such as `null`, `true` or `[1, 2]`."""
    if isinstance(value, list):
        items = ", ".join(format_setting(item) for item in value)
        return f"[{items}]"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _differing_settings(jobs: Sequence[Job]) -> list[Variation]:
    """Return the settings that differ, in the order of the config.

    A run that lacks a key differs in it only if a run of its kind has that key. So DPO's `train.beta` is no difference
    from an SFT run, and neither is `adapter.r` from a run without an adapter.
    """
    kinds_with_key = defaultdict(set)
    for job in jobs:
        for key in job.recorded:
            kinds_with_key[key].add(_kind(job, key))

    def settings_of(job: Job) -> dict[str, Any]:
        applicable = [key for key, kinds in kinds_with_key.items() if _kind(job, key) in kinds]
        return {"recipe": job.outline.recipe} | {key: job.recorded.get(key, NOT_SET) for key in applicable}

    return _variations(jobs, settings_of)


def _kind(job: Job, key: str) -> tuple[str, str]:
    """Return what decides whether a run can have a key at all: its recipe, and for an adapter's key the adapter."""
    adapter = job.recorded.get("adapter.name") if key.startswith("adapter.") else None
    return job.outline.recipe, str(adapter)


def _data_facts(job: Job) -> dict[str, Any]:
    """Return what is known of a run's rows."""
    facts: dict[str, Any] = {}
    if job.run and job.run.audit:
        audit = job.run.audit
        facts["source"] = audit.source
        facts["rows read"] = audit.counts.rows_read
        facts["rows to train on"] = audit.counts.train_rows
        facts["rows held out"] = audit.counts.held_out_rows
        if audit.held_out_digest:
            facts["digest of the held-out rows"] = audit.held_out_digest
    if job.outline.data_fingerprint:
        facts["digest of all rows"] = job.outline.data_fingerprint
    return facts


def _versions(job: Job) -> dict[str, Any]:
    return {package: version or "not installed" for package, version in job.outline.versions.items()}


def _source_facts(job: Job) -> dict[str, Any]:
    """Return what is known of where a run came from: its experiment, the user's commit, and its weights and code."""
    commit = "none"
    if job.outline.commit:
        commit = job.outline.commit[:_SHORT_COMMIT]
        if job.outline.uncommitted_changes:
            commit += " with changes"

    facts = {"experiment": job.outline.experiment or "none", "commit": commit}
    for section, name in _DIGEST_NAMES.items():
        if section in job.digests:
            facts[name] = job.digests[section]
    return facts


def _variations(jobs: Sequence[Job], facts_of: Callable[[Job], dict[str, Any]]) -> list[Variation]:
    """Return each fact that has several values among the runs of which it is known."""
    found: dict[str, dict[str, list[Job]]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        for name, value in facts_of(job).items():
            found[name][format_setting(value)].append(job)

    variations = []
    for name, jobs_by_value in found.items():
        if len(jobs_by_value) > 1:
            commonest_first = sorted(jobs_by_value.items(), key=lambda item: -len(item[1]))
            variations.append(Variation(name, dict(commonest_first)))
    return variations
