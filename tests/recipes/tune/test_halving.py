"""The course of a search, with scores from a formula in place of training."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.core.errors import UserError
from recipes.planning.machine import Gpu, Machine
from recipes.tune.devices import DevicePool
from recipes.tune.halving import Budget, search
from recipes.tune.space import Space, Trial

pytestmark = pytest.mark.quick
DEFAULT = Trial(1e-3, 2, 16)


class Scored:
    """Trials whose loss is a function's value. None stands for a trial that diverged."""

    def __init__(self, loss):
        self._loss = loss
        self.rounds = {}

    def train(self, trials, round_number):
        for trial in trials:
            self.rounds.setdefault(trial, round_number)

    def ranked(self, trials):
        assert set(trials) <= set(self.rounds)
        return sorted((trial for trial in dict.fromkeys(trials) if self._loss(trial) is not None), key=self._loss)

    def of_round(self, number):
        return [trial for trial, found in self.rounds.items() if found == number]


def space(**start):
    return Space("train.num_train_epochs", "adapter.r", replace(DEFAULT, **start), DEFAULT)


def bowl(rate=1e-3, length=2, rank=16):
    """A loss whose lowest point is at these values."""

    def loss(trial):
        distances = (trial.rate / rate, (trial.length / length) ** 0.3, (trial.variant / rank) ** 0.1)
        return sum(math.log(distance) ** 2 for distance in distances)

    return loss


@pytest.mark.parametrize(("start", "found"), [(3.3e-5, 8.9e-4), (0.03, 0.0011), (1e-3, 1e-3)])
def test_it_finds_the_rate_from_thirty_times_too_low_or_too_high(start, found):
    trials = Scored(bowl(length=6, rank=64))
    assert search(space(rate=start), Budget.of(14, has_default=False), trials) == Trial(found, 6, 64)
    assert [len(trials.of_round(number)) for number in (1, 2, 3)] == [9, 3, 1]


def test_a_short_trial_wins_where_longer_ones_overfit():
    assert search(space(), Budget.of(14, has_default=True), Scored(bowl(length=0.5))).length == 0.67


def test_the_second_round_compares_three_rates_though_one_rate_led_the_first():
    def loss(trial):
        best_rate = 3e-3 if trial.length < 1 else 1e-3
        return bowl(rate=best_rate)(trial)

    trials = Scored(loss)
    assert search(space(), Budget.of(14, has_default=False), trials).rate == 1e-3
    assert {trial.rate for trial in trials.of_round(2)} == {1e-3, 3e-3, 9e-3}


@pytest.mark.parametrize("has_default", [True, False])
def test_the_default_is_a_trial_unless_it_is_left_out(has_default):
    trials = Scored(bowl())
    winner = search(space(rate=1e-8), Budget.of(14, has_default=has_default), trials)
    assert (DEFAULT in trials.rounds) is has_default
    assert (winner == DEFAULT) is has_default


def test_it_goes_down_while_every_rate_diverges():
    def loss(trial):
        return None if trial.rate > 5e-5 else trial.rate

    assert search(space(), Budget.of(14, has_default=True), Scored(loss)).rate <= 5e-5
    assert search(space(), Budget.of(14, has_default=True), Scored(lambda trial: None)) is None


@settings(max_examples=200, deadline=None)
@given(st.integers(6, 60), st.booleans(), st.randoms(use_true_random=False), st.sampled_from([1, 2, 16]))
def test_whatever_the_scores_it_keeps_to_its_budget_and_names_the_best_trial(count, has_default, draw, rank):
    losses = {}

    def loss(trial):
        if trial not in losses:
            losses[trial] = draw.choice([None, draw.random(), draw.random()])
        return losses[trial]

    trials = Scored(loss)
    winner = search(space(rate=2e-4, variant=rank), Budget.of(count, has_default=has_default), trials)
    assert len(trials.rounds) <= count
    scores = [loss(trial) for trial in trials.rounds if loss(trial) is not None]
    assert (winner and loss(winner)) == min(scores, default=None)


def test_a_budget_too_small_for_three_rounds_is_refused_with_the_smallest():
    with pytest.raises(UserError, match="Give trials=6 or more"):
        Budget.of(5, has_default=True)
    assert Budget.of(5, has_default=False).rounds == [3, 1, 1]


def test_steps_and_ranks_are_whole_and_at_least_one():
    tiny = Space("train.max_steps", "adapter.r", Trial(1.234e-4, 1, 1), DEFAULT)
    assert (tiny.lengths, tiny.other_variants) == ([1, 1, 3], [4, 1])
    assert (tiny.rate(0), tiny.rate(1)) == (1.234e-4, 3.7e-4)


def pool(gpu_count, fits_on, used=None):
    gpus = tuple(Gpu(f"GPU-{number}", "A10", (8, 6), 2**34) for number in range(gpu_count))
    placement = SimpleNamespace(gpus=[gpus[number].uuid for number in used or range(gpu_count)])
    plan = SimpleNamespace(machine=Machine(gpus), placement=placement)
    return DevicePool.of(SimpleNamespace(devices="auto"), plan, fits_on)


@pytest.mark.parametrize(
    ("trials", "groups"),
    [(9, [[0], [2], [3], [5]]), (3, [[0], [2], [3], [5]]), (2, [[0, 2], [3, 5]]), (1, [[0, 2, 3, 5]])],
)
def test_fewer_trials_get_more_gpus_each(trials, groups):
    assert pool(6, lambda group: True, used=[0, 2, 3, 5]).groups_for(trials) == groups


def test_a_trial_gets_as_many_gpus_as_its_model_needs():
    assert pool(8, lambda group: len(group) >= 3).groups_for(9) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert pool(2, lambda group: False).groups_for(9) == [[0, 1]]


def test_a_gpu_too_small_for_a_trial_gets_none_alone():
    assert pool(3, lambda group: group != [1]).groups_for(9) == [[0], [2]]


def test_a_cpu_takes_one_trial_at_a_time():
    assert pool(0, lambda group: True).groups_for(9) == ["auto"]
