"""One command that uses a finished run, on the stand-in. It writes standin.json, with the ledger of all its work."""

import json
import runpy
import sys
from pathlib import Path

import torch

from recipes.config.compose import compose
from recipes.planning.hardware import described_machine
from tests.support.standin.run import pretending  # that module prepares the libraries


def main(name, hardware, *arguments):
    batches = []

    def note_batch(module, inputs):
        """Of each call with prompts: its rows, and whether attention could have taken cuDNN."""
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[1] > 1:
            batches.append({"rows": len(inputs[0]), "cudnn": torch.backends.cuda.cudnn_sdp_enabled()})

    torch.nn.modules.module.register_module_forward_pre_hook(note_batch)
    sys.argv[1:] = arguments
    with pretending(described_machine(compose("sft", [hardware])), has_values=True) as gpu:
        try:
            runpy.run_module(f"recipes.{name}", run_name="__main__")
        finally:
            Path("standin.json").write_text(json.dumps(gpu.ledger.as_json() | {"batches": batches}))


if __name__ == "__main__":
    main(*sys.argv[1:])
