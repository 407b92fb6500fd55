"""How much does each rank hold under each layout, in full fine-tuning with AdamW?

    python benchmarks/sharding.py [OVERRIDES]

Counts the bytes of every tensor that is alive on a rank just before its second optimizer step: weights, gradients and
optimizer state, with whatever buffers the layout keeps. Exits with 1 if fsdp or zero3 holds more than 0.6x of ddp.

It also shows the host memory that ranks take for an NF4 model before fsdp brings its layers to the devices.
"""

import gc
import json
import sys
import tempfile
from pathlib import Path

import recipes

SHORT_RUN = ["train.max_steps=2", "train.save_strategy=no", "dataset.eval_fraction=0"]
MIB = 2**20


def tensor_bytes() -> int:
    import torch

    storages = {}
    for item in gc.get_objects():
        if issubclass(type(item), torch.Tensor):
            for tensor in (item, item.grad if item.is_leaf else None):
                if tensor is not None and not tensor.is_meta:
                    storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
                    storages[storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())


def private_bytes() -> int:
    """Host memory of this process's own, which leaves out the mapped files that all ranks share."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024


class Measure(recipes.Plugin):
    def model_arguments(self, run):
        self._before = private_bytes()
        return {}

    def adapt_model(self, model, run):
        self._loading = private_bytes() - self._before
        return model

    def attach(self, trainer, run):
        from transformers import TrainerCallback

        loading, file = self._loading, run.folder / f"measured{trainer.args.process_index}.json"

        class BeforeStep(TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, **_):
                gc.collect()
                file.write_text(json.dumps({"tensors": tensor_bytes(), "loading": loading}))

        trainer.add_callback(BeforeStep())


def measure(*overrides: str) -> list[dict[str, int]]:
    with tempfile.TemporaryDirectory() as folder:
        recipes.train("sft", [*SHORT_RUN, *overrides, *sys.argv[1:], f"output_dir={folder}"], plugins=[Measure()])
        return [json.loads(file.read_text()) for file in Path(folder).glob("measured*.json")]


def main() -> int:
    held = {
        layout: max(rank["tensors"] for rank in measure(f"parallel={layout}", "devices=2", "adapter=none"))
        for layout in ("ddp", "fsdp", "zero2", "zero3")
    }
    loading = {
        (layout, ranks): sum(
            rank["loading"] for rank in measure(f"parallel={layout}", f"devices={ranks}", "quantization=nf4")
        )
        for layout, ranks in (("ddp", 2), ("fsdp", 1), ("fsdp", 2))
    }
    print("\nWeights, gradients and optimizer state on the fuller of two ranks:")
    for layout, size in held.items():
        print(f"  {layout:6}{size / MIB:7,.0f} MiB  {size / held['ddp']:.2f}x")
    print("Private host memory that loading and adapting an NF4 model takes, all ranks together:")
    for (layout, ranks), size in loading.items():
        print(f"  {layout:6}on {ranks}{size / MIB:7,.0f} MiB")
    return 0 if max(held["fsdp"], held["zero3"]) <= 0.6 * held["ddp"] else 1


if __name__ == "__main__":
    sys.exit(main())
