"""Says what a sweep with several seeds has shown: which settings matter, and whether its best group is ahead."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from recipes.report.comparable import why_not_comparable
from recipes.report.groups import Group, describe
from recipes.report.noise import FALSE_ALARM_RATE, Difference, SeedNoise
from recipes.run_folder.objective import Objective

# Paired seeds can reveal a difference of any size. One below this share of the seeds' spread counts as none.
_NEGLIGIBLE = 0.1
# A setting is not cleared if a gap is this many times the seeds' spread, and would count at this false-alarm rate.
_LARGE = 2
_LENIENT_RATE = 0.3

Verdict = Literal["matters", "small", "ahead", "within_noise", "unknown"]


@dataclass(frozen=True)
class Finding:
    """A verdict on one setting or on the best group, with the sentence that tells it."""

    verdict: Verdict
    text: str


@dataclass(frozen=True)
class _Gap:
    """How much better one value of a setting is than another, over pairs of groups that differ in nothing else."""

    better: str
    worse: str
    pairs: list[tuple[Group, Group]]  # the group with the better value comes first
    difference: Difference


class Evidence:
    """The scores of a sweep's groups, the best group first, of which at least one has two seeds.

    `keys` are the settings that were varied, and `followers` the keys that only follow the seed.
    """

    def __init__(
        self, groups: Sequence[Group], objective: Objective, keys: Sequence[str], followers: Collection[str]
    ) -> None:
        self._groups = groups
        self._scored = [group for group in groups if group.scores(objective)]
        self._objective = objective
        self._keys = keys
        self._followers = followers

        merits = {}  # the scores, with the sign that makes the highest the best
        for group in self._scored:
            merits[group] = {seed: -objective.cost(score) for seed, score in group.scores(objective).items()}
        self._noise = SeedNoise(merits, max(group.resolution(objective) for group in self._scored))

    def about_the_best(self) -> Finding:
        """Say whether the first group is ahead of every other by more than noise.

        The best of many equal groups is ahead by luck. Requiring it to beat each other group in a two-sided test
        allows for that however many there are (Hung and Fithian, "Rank verification for exponential families").
        """
        best, *others = self._scored
        if not others:
            return Finding("unknown", "Only one group of settings has a score, so there is nothing to compare it with.")
        if not self._are_comparable(self._scored):
            return Finding("unknown", "No group can be called the best, since their scores cannot be compared.")

        name = self._name(best)
        leads = [self._noise.difference({best: 1, other: -1}) for other in others]
        for other, lead in zip(others, leads, strict=True):
            if lead.size <= 0 or not self._is_real(lead, FALSE_ALARM_RATE):
                rival = "the next" if other is others[0] else "another"
                return Finding("within_noise", f"The best, {name}, is within noise of {rival}, {self._name(other)}.")
        amount = self._amount(leads[0].size)
        return Finding("ahead", f"The best, {name}, is ahead of the next by {amount}, which is beyond the noise.")

    def about_setting(self, key: str) -> Finding:
        """Say whether a setting changes the score by more than the seeds' noise, and which of its values failed."""
        finding = self._judge(key)
        scored_values = {group.setting(key) for group in self._scored}
        failed_values = []
        for value in dict.fromkeys(group.setting(key) for group in self._groups):
            jobs = [job for group in self._groups if group.setting(key) == value for job in group.jobs]
            if value is not None and value not in scored_values and all(job.has_failed for job in jobs):
                failed_values.append(value)
        if not failed_values:
            return finding

        text = f"{key} matters: every job with {' or '.join(failed_values)} failed."
        if finding.verdict != "unknown":
            text += f" Among the other values, {finding.text}"
        return Finding("matters", text)

    def _judge(self, key: str) -> Finding:
        """Compare each two values of a setting, on average and at each single combination of the other settings."""
        pairs_by_values = self._pairs_that_differ_in(key)
        if not pairs_by_values:
            reason = "no two groups with scores that can be compared differ in it alone"
            return Finding("unknown", f"{key} cannot be judged: {reason}.")

        averages = [self._gap(key, pairs) for pairs in pairs_by_values]
        singles = [self._gap(key, [pair]) for pairs in pairs_by_values if len(pairs) > 1 for pair in pairs]
        real_averages, real_singles = self._real_gaps(averages, singles, FALSE_ALARM_RATE)
        if real_singles:
            widest = max(real_singles, key=_size)
            if not real_averages or self._stands_out(widest, averages, len(singles)):
                return self._tell_gap(key, widest, self._where(key, widest))
        if real_averages:
            return self._tell_gap(key, max(real_averages, key=_size), "")
        return self._tell_no_gap(key, averages, singles)

    def _real_gaps(
        self, averages: Sequence[_Gap], singles: Sequence[_Gap], rate: float
    ) -> tuple[list[_Gap], list[_Gap]]:
        """Return the gaps of each kind that are beyond noise.

        The two kinds share the false-alarm rate equally, and each divides its part among its gaps.
        """
        if singles:
            rate /= 2
        real_averages = [gap for gap in averages if self._is_real(gap.difference, rate / len(averages))]
        real_singles = [gap for gap in singles if self._is_real(gap.difference, rate / len(singles))]
        return real_averages, real_singles

    def _tell_no_gap(self, key: str, averages: Sequence[_Gap], singles: Sequence[_Gap]) -> Finding:
        """Return the finding for a setting with no gap beyond noise. If a gap is large all the same, ask for seeds."""
        likely_averages, likely_singles = self._real_gaps(averages, singles, _LENIENT_RATE)
        for gaps in (likely_averages, likely_singles):
            widest = max(gaps, key=_size, default=None)
            if widest and _size(widest) > _LARGE * self._noise.spread:
                where = self._where(key, widest) if gaps is likely_singles else ""
                return Finding(
                    "unknown", f"{key} may matter{where}: {self._claim(widest)}, but it takes more seeds to be sure."
                )

        text = f"{key} makes no difference beyond the seeds' noise: "
        if all(self._is_zero(_size(gap)) for gap in (*averages, *singles)):
            return Finding("within_noise", text + "its values score the same.")
        widest = max(averages, key=_size)
        rate = FALSE_ALARM_RATE / (2 if singles else 1) / len(averages)
        limit = max(widest.difference.threshold(rate), _NEGLIGIBLE * self._noise.spread)
        text += f"its values are {self._amount(_size(widest))} apart, and noise could explain {self._amount(limit)}."
        return Finding("within_noise", text)

    def _where(self, key: str, single: _Gap) -> str:
        """Return words for the values that the other settings have in a single pair of groups."""
        others = [other for other in self._keys if other != key]
        return f" where {describe(single.pairs[0][0], others)}"

    def _claim(self, gap: _Gap) -> str:
        return f"{gap.better} is better than {gap.worse} by {self._amount(_size(gap))}"

    def _tell_gap(self, key: str, gap: _Gap, where: str) -> Finding:
        """Return the finding for a gap that is beyond noise. It is small if a change of seed does more."""
        claim = self._claim(gap)
        if _size(gap) >= self._noise.spread:
            return Finding("matters", f"{key} matters{where}: {claim}.")
        spread = self._amount(self._noise.spread)
        return Finding(
            "small", f"{key} makes less difference than the seed{where}: {claim}, and seeds scatter by {spread}."
        )

    def _pairs_that_differ_in(self, key: str) -> list[list[tuple[Group, Group]]]:
        """Return, for each two values of a setting, the pairs of groups that have them and differ in nothing else."""
        by_other_settings = defaultdict(list)
        for group in sorted(self._scored, key=lambda group: str(group.setting(key))):
            by_other_settings[tuple(group.setting(other) for other in self._keys if other != key)].append(group)

        by_values = defaultdict(list)
        for groups in by_other_settings.values():
            for one, other in itertools.combinations(groups, 2):
                if one.setting(key) != other.setting(key) and self._are_comparable([one, other]):
                    by_values[one.setting(key), other.setting(key)].append((one, other))
        return list(by_values.values())

    def _gap(self, key: str, pairs: list[tuple[Group, Group]]) -> _Gap:
        """Return the mean difference within these pairs, each turned so that the better value comes first."""
        if self._noise.difference(_weights(pairs)).size < 0:
            pairs = [(other, one) for one, other in pairs]
        better, worse = (group.setting(key) or "leaving it out" for group in pairs[0])
        return _Gap(better, worse, pairs, self._noise.difference(_weights(pairs)))

    def _stands_out(self, single: _Gap, averages: Sequence[_Gap], candidates: int) -> bool:
        """Return whether one pair's gap differs by more than noise from the average gap between the same values."""
        average = next(gap for gap in averages if {gap.better, gap.worse} == {single.better, single.worse})
        sign = 1 if average.better == single.better else -1
        weights = _weights(single.pairs)
        for group, weight in _weights(average.pairs).items():
            weights[group] -= sign * weight
        return self._is_real(self._noise.difference(weights), FALSE_ALARM_RATE / candidates)

    def _is_real(self, difference: Difference, rate: float) -> bool:
        return abs(difference.size) > _NEGLIGIBLE * self._noise.spread and difference.is_clear(rate)

    def _are_comparable(self, groups: Sequence[Group]) -> bool:
        jobs = [job for group in groups for job in group.jobs]
        return not why_not_comparable(jobs, self._objective, self._followers)

    def _name(self, group: Group) -> str:
        return describe(group, self._keys) or group.jobs[0].name

    def _is_zero(self, size: float) -> bool:
        return self._objective.show(size) == self._objective.show(0)

    def _amount(self, size: float) -> str:
        """Return a difference between scores as text. That between two percentages is in points."""
        if self._objective.is_share:
            return f"{100 * size:.1f} points"
        if self._is_zero(size):
            return f"{size:.2g}"
        return self._objective.show(size)


def _weights(pairs: Sequence[tuple[Group, Group]]) -> dict[Group, float]:
    """Return the weight of each group in the mean, over the pairs, of the first's score minus the second's."""
    weights: dict[Group, float] = defaultdict(float)
    for one, other in pairs:
        weights[one] += 1 / len(pairs)
        weights[other] -= 1 / len(pairs)
    return weights


def _size(gap: _Gap) -> float:
    return abs(gap.difference.size)
