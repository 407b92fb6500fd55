"""The base class of plugins. The built-in features are plugins too, and use nothing but these hooks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import nn

    from recipes.core.config import Config
    from recipes.core.layout import ParallelLayout
    from recipes.core.quantizer import Quantizer
    from recipes.core.run import Run
    from recipes.core.trainer import PluginTrainer


class Plugin:
    """Override the hooks you need. A plugin's options are its constructor's arguments.

    `check` and `transform_row` run before the ranks start. Each rank then gets its own copy of the plugin and runs
    the other hooks, in the order below. Name other methods with a leading underscore: a public one is taken for a
    misspelt hook.
    """

    provides: ClassVar[Sequence[ParallelLayout | Quantizer]] = ()  # which the config can then name

    def check(self, config: Config) -> Iterable[str]:
        """Return what is wrong with the config, each problem with its fix. Runs before anything is downloaded."""
        return ()

    def transform_row(self, row: dict[str, Any]) -> dict[str, Any] | None:
        """Change a row as it was read from the source, or return None to drop it. Dropped rows are counted."""
        return row

    def trainer_arguments(self, run: Run) -> Mapping[str, Any]:
        """Return arguments for the recipe's config class, such as `SFTConfig`."""
        return {}

    def model_arguments(self, run: Run) -> Mapping[str, Any]:
        """Return arguments for `from_pretrained`. The trainer's exist by now, so `PartialState()` is safe."""
        return {}

    def adapt_model(self, model: nn.Module, run: Run) -> nn.Module:
        """Change or wrap the model that will be trained, and return it."""
        return model

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        """Add callbacks to the trainer, or otherwise set it up, just before training."""


HOOKS = tuple(name for name, member in vars(Plugin).items() if callable(member) and not name.startswith("_"))
