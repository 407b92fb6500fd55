"""A plugin that adds a term to the loss, and a score to each evaluation.

The term is PaLM's z-loss, which keeps the logits from drifting. From the folder that holds this file:

    python -m recipes.sft +plugins.mine._target_=z_loss.ZLoss +plugins.mine.weight=1e-4
"""

import math
from typing import Any

from tunewright import Plugin, PluginTrainer, Run


class ZLoss(Plugin):
    def __init__(self, weight: float = 1e-4) -> None:
        self.weight = weight

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        from transformers import TrainerCallback

        class Perplexity(TrainerCallback):
            def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
                metrics["perplexity"] = math.exp(metrics["eval_loss"])

        trainer.loss_terms["z"] = lambda logits, labels: self.weight * logits.logsumexp(-1).square()
        trainer.add_callback(Perplexity())
