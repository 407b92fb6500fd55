"""One run on the stand-in. It writes standin.json, with the ledgers of the start-up and of the last step."""

import argparse
import importlib
import json
import os
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

from recipes.models.hub import cache_only, limit_hub_traffic

limit_hub_traffic()
with cache_only():
    import bitsandbytes  # noqa: F401  once there seems to be a GPU, it would look for its CUDA library

from transformers import TrainerCallback  # noqa: E402

from recipes import Plugin  # noqa: E402
from recipes.config.compose import compose  # noqa: E402
from recipes.pipeline import execute  # noqa: E402
from recipes.planning.hardware import described_machine  # noqa: E402
from tests.support.standin.ledger import Ledger  # noqa: E402
from tests.support.standin.machine import pretending  # noqa: E402


class _Steps(TrainerCallback):
    """The first step is not a usual one, since it makes the optimizer's state."""

    def __init__(self, gpu, trainer, report):
        self._gpu, self._trainer, self._report = gpu, trainer, report

    def on_step_begin(self, *_, **__):
        self._report.setdefault("start", self._gpu.ledger.as_json())
        self._gpu.ledger = Ledger()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            sizes = {"tokens": self._trainer.throughput.step_tokens, "passes": len(self._trainer.nan_guard.losses)}
            self._report["step"] = self._gpu.ledger.as_json() | sizes


class Counting(Plugin):
    gpu = report = None  # not options, which would go into the run's fingerprint

    def attach(self, trainer, run):
        trainer.add_callback(_Steps(self.gpu, trainer, self.report))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-values", action="store_true")
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    config = compose(options.recipe, options.overrides)
    machine, recipe = described_machine(config), importlib.import_module(f"recipes.{options.recipe}").RECIPE
    with pretending(machine, has_values=not options.without_values) as Counting.gpu:
        Counting.report = {}
        summary = execute(recipe, config.model_copy(update={"hardware": "auto"}), plugins=[Counting()])
    environment = {name: value for name, value in os.environ.items() if name.startswith("PYTORCH")}
    if os.environ.get("RANK", "0") == "0":
        Path("standin.json").write_text(json.dumps(Counting.report | {"summary": summary, "environment": environment}))


if __name__ == "__main__":
    main()
