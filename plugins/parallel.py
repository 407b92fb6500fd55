"""Sets the trainer up for the planned layout."""

from __future__ import annotations

from typing import Any

from recipes.core.plugin import Plugin
from recipes.core.run import Run


class ParallelPlugin(Plugin):
    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        if run.plan.parallel.value != "ddp":
            return {}
        defaults = {
            # Under PEFT the trainer would search the graph in every pass. Only a router leaves parameters unused.
            "ddp_find_unused_parameters": run.model.has_router,
            # Every rank loaded the same buffers, and a language model's do not change.
            "ddp_broadcast_buffers": False,
        }
        return {name: value for name, value in defaults.items() if name not in run.config.trainer_settings}
