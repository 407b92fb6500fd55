"""Finds the components that a run names. Shared code knows them only as `Component`, and `evaluate` as `Evaluator`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from recipes.core.config import Config
from recipes.core.plugin import Plugin
from recipes.core.run import BaseModel, Component, PreparedData
from recipes.methods.evaluator import Evaluator
from recipes.methods.rewards.component import Rewards
from recipes.methods.rewards.evaluator import RewardEvaluator
from recipes.methods.teacher.component import Teacher
from recipes.methods.teacher.evaluator import TeacherEvaluator
from recipes.run_folder.finished_run import FinishedRun

COMPONENTS: tuple[type[Component], ...] = (Teacher, Rewards)
EVALUATORS: tuple[type[Evaluator], ...] = (TeacherEvaluator, RewardEvaluator)


def component_problems(config: Config) -> Iterator[str]:
    """Yield what is wrong with the settings of the components that the config names, without using the network."""
    for kind in _named_in(config):
        yield from kind.problems(config)


def with_component_settings(config: Config, find_model: Callable[[], BaseModel]) -> Config:
    """Return the config with the settings that its components decide before the rows are prepared."""
    for kind in _named_in(config):
        config = kind.settle_config(config, find_model)
    return config


def component_warnings(config: Config, data: PreparedData) -> Iterator[str]:
    """Yield the components' warnings about the prepared rows, or raise `UserError` if one cannot work with them."""
    for kind in _named_in(config):
        yield from kind.check_rows(config, data)


def find_components(config: Config, plugins: Iterable[Plugin] = ()) -> tuple[Component, ...]:
    """Return the components that the config names. No weights are downloaded."""
    return tuple(kind.find(config, plugins) for kind in _named_in(config))


def frozen_model_bytes(config: Config, components: Iterable[Component]) -> Callable[[int], float]:
    """Return a function from the bytes of an unquantized number to the bytes of all the components' models."""
    counters = [component.model_bytes(config) for component in components]
    return lambda itemsize: sum(count(itemsize) for count in counters)


def find_evaluators(run: FinishedRun) -> list[Evaluator]:
    """Return an evaluator for each component in the run's record. Nothing is loaded, and no user's code runs."""
    return [kind(run) for kind in EVALUATORS if kind.applies_to(run.record)]


def _named_in(config: Config) -> list[type[Component]]:
    return [kind for kind in COMPONENTS if kind.is_named_in(config)]
