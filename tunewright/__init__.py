"""Tunewright: fine-tune language models, with the same result on any number of devices.

This package gives the public names. The code behind them is in the packages `recipes` and `plugins`. Each name is
imported when it is first used, since some need torch.

To add a name, import it under `TYPE_CHECKING` and list its module in `_MODULES`.
"""

import importlib
from typing import TYPE_CHECKING

from tunewright._shared_names import claim_package_names

__version__ = "0.1.0"

claim_package_names()

_MODULES = {
    "train": "recipes",
    "Plugin": "recipes",
    "Recipe": "recipes",
    "RunError": "recipes",
    "TunewrightError": "recipes",
    "UserError": "recipes",
    "DefaultRules": "recipes.core.defaults",
    "Length": "recipes.core.defaults",
    "ParallelLayout": "recipes.core.layout",
    "Quantizer": "recipes.core.quantizer",
    "NO_LOSS": "recipes.core.run",
    "MemoryNeeds": "recipes.core.run",
    "COMPLETIONS": "recipes.data.row_kinds",
    "COMPLETIONS_OR_PROMPTS": "recipes.data.row_kinds",
    "LABELLED": "recipes.data.row_kinds",
    "PAIRS": "recipes.data.row_kinds",
    "PROMPTS": "recipes.data.row_kinds",
    "run_as_command": "recipes.pipeline",
    "adapted_model": "recipes.training.build",
    "trainer_arguments": "recipes.training.build",
    "StepTrainer": "recipes.training.step_trainer",
    "Config": "recipes.core.config",
    "Run": "recipes.core.run",
    "PluginTrainer": "recipes.core.trainer",
    "load_reference": "recipes.training.build",
    "SamplingTrainer": "recipes.methods.sampling.trainer",
    "sampling_problems": "recipes.methods.sampling.settings",
    "Rewarder": "recipes.methods.rewards.rewarder",
    "load_teacher": "recipes.methods.teacher.component",
}

if TYPE_CHECKING:
    from recipes import Plugin as Plugin
    from recipes import Recipe as Recipe
    from recipes import RunError as RunError
    from recipes import TunewrightError as TunewrightError
    from recipes import UserError as UserError
    from recipes import train as train
    from recipes.core.config import Config as Config
    from recipes.core.defaults import DefaultRules as DefaultRules
    from recipes.core.defaults import Length as Length
    from recipes.core.layout import ParallelLayout as ParallelLayout
    from recipes.core.quantizer import Quantizer as Quantizer
    from recipes.core.run import NO_LOSS as NO_LOSS
    from recipes.core.run import MemoryNeeds as MemoryNeeds
    from recipes.core.run import Run as Run
    from recipes.core.trainer import PluginTrainer as PluginTrainer
    from recipes.data.row_kinds import COMPLETIONS as COMPLETIONS
    from recipes.data.row_kinds import COMPLETIONS_OR_PROMPTS as COMPLETIONS_OR_PROMPTS
    from recipes.data.row_kinds import LABELLED as LABELLED
    from recipes.data.row_kinds import PAIRS as PAIRS
    from recipes.data.row_kinds import PROMPTS as PROMPTS
    from recipes.methods.rewards.rewarder import Rewarder as Rewarder
    from recipes.methods.sampling.settings import sampling_problems as sampling_problems
    from recipes.methods.sampling.trainer import SamplingTrainer as SamplingTrainer
    from recipes.methods.teacher.component import load_teacher as load_teacher
    from recipes.pipeline import run_as_command as run_as_command
    from recipes.training.build import adapted_model as adapted_model
    from recipes.training.build import load_reference as load_reference
    from recipes.training.build import trainer_arguments as trainer_arguments
    from recipes.training.step_trainer import StepTrainer as StepTrainer
else:  # hidden from type checkers, so that they still report a misspelt name
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'tunewright' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
