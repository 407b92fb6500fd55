"""What to try when tuning has not beaten the best baseline."""

from __future__ import annotations

from contextlib import suppress

from recipes.cli.run_file import expand_run_file
from recipes.config.compose import compose
from recipes.core.errors import UserError
from recipes.core.run import Recipe
from recipes.data.for_scoring import ScoredRows
from recipes.evaluate.conclusion import LONGER
from recipes.models.loading import empty_model, model_config
from recipes.planning.machine import Machine
from recipes.planning.planner import Planner
from recipes.planning.workload import assumed_workload
from recipes.run_folder.commands import command_on_run, consent_to
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.folder import CONFIG
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.run_folder.schema import Advice, Worth
from recipes.terminal.console import command_line

# Chat models that need no token, the smallest first.
_LARGER_PRESETS = ("qwen3_0_6b", "phi4_mini", "qwen3_8b", "mistral_small3_2_24b")
_LEAST_GROWTH = 2  # in parameters, for a model to be worth another run


def with_advice(worth: Worth, run: FinishedRun, recipe: Recipe, data: ScoredRows, machine: Machine) -> Worth:
    """Return the outcome with what is worth trying after it. `machine` is as it was before any model was loaded."""
    if worth.verdict == "better" or isinstance(run, ForeignAdapter):
        return worth

    advice = []
    if worth.lacks_rows:
        command = command_on_run("evaluate", recipe, run.folder, "dataset.path=FILE", "generate=all")
        advice.append(Advice(text="Score more rows that the run has not seen", command=command))
        return worth.model_copy(update={"advice": advice})

    if _may_be_cut_short(run):
        longer = f"train.max_steps={LONGER * run.summary.steps}"
        command = command_line(recipe.command, str(run.folder / CONFIG), longer, *consent_to(run.folder))
        advice.append(Advice(text="Train for longer", command=command))
    if any(map(data.kind.shows_a_good_reply, data.rows)):  # bare prompts cannot be wrong
        command = command_on_run("suspects", recipe, run.folder, "to=suspects.csv")
        advice.append(Advice(text="Look for wrong rows", command=command))
    if not run.record.run.ends_a_search:
        command = command_line("tune", f"recipe={recipe.command}", str(run.folder / CONFIG), *consent_to(run.folder))
        advice.append(Advice(text="Search for better settings", command=command))
    preset = larger_preset(run, recipe, machine, longest_row=max(sum(data.kind.parts(row)) for row in data.rows))
    if preset:
        command = command_line(recipe.command, str(run.folder / CONFIG), f"model={preset}")
        advice.append(Advice(text="Train a larger model, which fits this machine", command=command))
    return worth.model_copy(update={"advice": advice})


def _may_be_cut_short(run: FinishedRun) -> bool:
    """Return whether the run was still learning, or was ended by `train.max_steps` before anything went wrong."""
    verdict = run.summary.verdict
    if verdict is None or run.record.run.ends_a_search:  # a search has tried a longer run
        return False
    if verdict.kind == "still_learning":
        return True
    return verdict.kind in ("learnt", "unclear") and run.record.train_settings.get("max_steps", -1) > 0


def larger_preset(run: FinishedRun, recipe: Recipe, machine: Machine, longest_row: int) -> str | None:
    """Return the smallest preset that is much larger than the run's model, if the same run with it fits the machine.

    Another model would lose an earlier stage, and may not take images, so such runs get none. Nothing is downloaded.
    """
    from transformers import AutoConfig

    if run.earlier_stage or run.learnt_images or run.record.teacher:
        return None
    trusted = run.model.trust_remote_code

    with suppress(UserError):  # the run's settings need consent, or do not go with that model on this machine
        own_parameters = empty_model(model_config(run.tuned_model, trusted), trusted).num_parameters()
        for preset in _LARGER_PRESETS:
            config = compose(recipe, expand_run_file(recipe, [str(run.folder / CONFIG), f"model={preset}"], []))
            shape = {key: value for key, value in (config.model.shape or {}).items() if key != "name"}
            workload = assumed_workload(config, recipe.rows, longest_row, continues=False)
            forecast = Planner(recipe, config, machine).plan(AutoConfig.for_model(**shape), workload)
            if forecast.plan.memory.value is None or any(forecast.shortages(run.folder)):
                return None
            if forecast.parameters >= _LEAST_GROWTH * own_parameters:
                return preset
    return None
