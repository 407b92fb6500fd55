"""What a sweep with several seeds is said to have shown, on scores whose truth is known."""

import itertools
import random
from collections import Counter
from pathlib import Path

import pytest
from scipy import stats

from recipes.report.jobs import Job
from recipes.report.noise import SeedNoise
from recipes.report.ranking import rank
from recipes.report.records import ReportedRun
from recipes.run_folder.migrate import migrated_summary
from recipes.run_folder.objective import Objective
from recipes.run_folder.schema import RunOutline

pytestmark = pytest.mark.quick
LOSS = Objective("loss", higher_is_better=False)


def job(score, seed, *, metric="loss", rows="same", **settings):
    """A job of a sweep over the seed and these settings. Without a score, it failed before it had a folder."""
    settings["train.seed"] = seed
    swept = {key: str(value) for key, value in settings.items()}
    if score is None:
        return Job(swept, "failed", "no luck")
    counts = {"format": "chat", "rows_read": 20, "train_rows": 15, "held_out_rows": 5}
    summary = migrated_summary({"status": "finished", "eval_after": {metric: score}, "data": counts})
    outline = RunOutline(recipe="sft", data_fingerprint=rows)
    return Job(swept, "finished", run=ReportedRun(Path("run"), "finished", outline, settings, summary, None, []))


def grid(score, a=(0, 1), b=(0, 1), seeds=(1, 2, 3)):
    """Rank a grid over the settings `a` and `b`, where `score(a, b, seed)` is each job's loss."""
    return rank([job(score(*cell), cell[2], a=cell[0], b=cell[1]) for cell in itertools.product(a, b, seeds)], LOSS)


def verdicts(ranking):
    return {key: finding.verdict for key, finding in ranking.findings.items()} | {"best": ranking.best.verdict}


def simulate(sweeps, *, effect=lambda a, b: 0, scatter=lambda a: 1, b_changes_noise=True, lost=0.0, **shape):
    """Return how often `a` and `b` are said to make a difference, and the best to be ahead, in random sweeps.

    Each seed shifts all its jobs alike, and each job has noise of its own. `lost` is the share of jobs that fail.
    """
    draw = random.Random(0)
    claims = Counter()
    for _ in range(sweeps):
        noise = {}

        def score(a, b, seed, noise=noise):
            shift = noise.setdefault(seed, draw.gauss(0, 1))
            own = noise.setdefault((a, b if b_changes_noise else 0, seed), draw.gauss(0, scatter(a)))
            if seed != 1 and draw.random() < lost:
                return None
            return 100 + effect(a, b) + shift + own

        for name, verdict in verdicts(grid(score, **shape)).items():
            claims[name] += verdict in ("matters", "small", "ahead")
            claims[f"{name} cleared"] += verdict == "within_noise"
    return {name: count / sweeps for name, count in claims.items()}


@pytest.mark.parametrize(
    "sweep",
    [
        {},
        {"a": range(6), "b": [0]},
        {"lost": 0.2, "seeds": (1, 2, 3, 4)},
        {"b_changes_noise": False},
        {"b_changes_noise": False, "seeds": (1, 2)},
        {"scatter": lambda a: 1 + 9 * a},
    ],
    ids=[
        "plain",
        "best of six",
        "failed jobs",
        "an idle setting",
        "an idle setting and two seeds",
        "one value is noisier",
    ],
)
def test_noise_alone_is_seldom_called_a_finding(sweep):
    claims = simulate(200, **sweep)
    assert max(claims.get(name, 0) for name in ("a", "b", "best")) <= 0.08


def test_a_real_effect_is_found_and_the_other_setting_is_cleared():
    claims = simulate(200, effect=lambda a, b: 4 * a)
    assert claims["a"] >= 0.85
    assert claims["a cleared"] <= 0.1
    assert claims["b cleared"] >= 0.9
    assert claims["best"] <= 0.08


def test_two_groups_get_the_paired_t_test():
    one, other = [1.0, 2.5, 1.7, 3.0], [1.2, 2.6, 2.1, 3.1]
    difference = SeedNoise({"one": dict(enumerate(one)), "other": dict(enumerate(other))}).difference(
        {"one": 1, "other": -1}
    )
    interval = stats.ttest_rel(one, other).confidence_interval()
    assert difference.size + difference.threshold(0.05) == pytest.approx(interval.high)


def test_groups_with_one_seed_do_not_keep_the_others_from_being_paired():
    low, high = {1: 5.490, 2: 5.475, 3: 5.462}, {1: 6.043, 2: 6.030, 3: 6.010}
    scores = {"low": low, "high": high, "low again": dict(low), "high again": dict(high)}
    scores |= {"plugin": {1: low[1]}, "short": {1: 6.106}}

    difference = SeedNoise(scores).difference({"plugin": 1, "low": -1})

    assert difference.size == pytest.approx(0, abs=0.003)  # the plain means are 0.014 apart


def test_two_groups_with_two_seeds_are_compared_by_their_plain_means():
    one, other = [1.0, 2.5], [1.2, 2.6]
    noise = SeedNoise({"one": dict(enumerate(one)), "other": dict(enumerate(other))})
    difference = noise.difference({"one": 1, "other": -1})
    assert difference.size / difference.standard_error == pytest.approx(stats.ttest_ind(one, other).statistic)


def ripple(a, b, seed):
    return random.Random(f"{a} {b} {seed}").gauss(0.05 * seed, 0.01)


def test_the_output_says_which_setting_matters_and_which_does_not():
    first, second, best = grid(lambda a, b, seed: 2 - a + ripple(a, b, seed)).sentences
    assert first.startswith("a matters: 1 is better than 0 by ")
    assert second.startswith("b makes no difference beyond the seeds' noise: its values are 0.00")
    assert best.startswith("The best, a=1 b=")
    assert "is within noise of the next, a=1 b=" in best


def test_a_setting_whose_effects_cancel_on_average_still_matters():
    ranking = grid(lambda a, b, seed: 2 + (a == b) + ripple(a, b, seed))
    assert ranking.findings["b"].text.startswith("b matters where a=")


def test_a_setting_that_matters_at_one_value_of_another_is_told_with_that_value():
    ranking = grid(lambda a, b, seed: 2 - (a == 2 and b == 1) + ripple(a, b, seed), a=(0, 1, 2))
    assert ranking.findings["b"].text.startswith("b matters where a=2: 1 is better than 0 by ")
    assert ranking.best.verdict == "ahead"


def test_a_steady_difference_that_is_smaller_than_the_seeds_is_told_as_such():
    ranking = grid(lambda a, b, seed: 0.09 * seed + 0.02 * a + ripple(a, b, seed) / 100, b=[0])
    assert ranking.findings["a"].text.startswith("a makes less difference than the seed: 0 is better than 1 by 0.0")


def test_a_large_gap_on_too_few_seeds_is_neither_claimed_nor_cleared():
    scores = {(0, 1): 1.0, (0, 2): 1.2, (1, 1): 1.7, (1, 2): 1.5}
    finding = grid(lambda a, b, seed: scores[a, seed], b=[0], seeds=(1, 2)).findings["a"]
    assert finding.text == "a may matter: 0 is better than 1 by 0.5000, but it takes more seeds to be sure."


def test_scores_without_any_scatter_are_handled():
    assert verdicts(grid(lambda a, b, seed: 0.1 + a)) == {"a": "matters", "b": "within_noise", "best": "within_noise"}
    assert grid(lambda a, b, seed: 0.0).findings["a"].text.endswith("its values score the same.")


def test_one_more_right_row_of_five_is_no_finding_although_every_seed_agrees():
    jobs = [job(0.8 + 0.2 * a, seed, metric="reward_accuracy", a=a) for a in (0, 1) for seed in (1, 2, 3)]
    ranking = rank(jobs, Objective("reward_accuracy", True))
    assert set(verdicts(ranking).values()) == {"within_noise"}
    assert ranking.group_standings[0].interval == pytest.approx((0.7516, 1), abs=1e-4)


def test_a_group_that_lost_its_worst_seed_is_not_called_ahead():
    ranking = grid(lambda a, b, seed: None if (a, seed) == (1, 3) else seed + ripple(a, b, seed) / 10, b=[0])
    assert ranking.group_standings[0].group.setting("a") == "1"
    assert ranking.best.verdict == "within_noise"


def test_a_value_at_which_every_job_fails_matters():
    ranking = grid(lambda a, b, seed: None if a == 2 else 1 + ripple(0, b, seed), a=(0, 1, 2))
    text = ranking.findings["a"].text
    assert text.startswith("a matters: every job with 2 failed. Among the other values, a makes no difference")


def test_groups_with_other_seeds_are_compared_without_pairing():
    jobs = [job(a + seed / 100, seed + 10 * a, a=a) for a in (0, 1) for seed in (1, 2, 3)]
    assert verdicts(rank(jobs, LOSS)) == {"a": "matters", "best": "ahead"}


def test_settings_that_only_change_together_are_not_judged():
    jobs = [job(a + seed / 100, seed, a=a, b=a) for a in (0, 1, 2) for seed in (1, 2)]
    assert verdicts(rank(jobs, LOSS)) == {"a": "unknown", "b": "unknown", "best": "ahead"}


def test_a_setting_that_changes_the_held_out_rows_is_not_judged():
    jobs = [
        job(a + b + ripple(a, b, seed), seed, rows=str(a), a=a, b=b)
        for a in (0, 1)
        for b in (0, 1)
        for seed in (1, 2, 3)
    ]
    assert verdicts(rank(jobs, LOSS)) == {"a": "unknown", "b": "matters", "best": "unknown"}


def test_trials_that_each_have_a_seed_and_settings_of_their_own_show_nothing_of_the_noise():
    ranking = rank([job(trial, trial, **{"adapter.r": trial}) for trial in (1, 2, 3)], LOSS)
    assert len(ranking.group_standings) == 3
    assert ranking.findings == {}
    assert "train.seed=1,2,3" in ranking.best.text
