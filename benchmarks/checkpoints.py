"""What do checkpoints cost a LoRA run under the default settings?

    python benchmarks/checkpoints.py [OVERRIDE ...]

It times the saves of a short run, and sets them against the default interval. Exits with 1 if that is 2% or more.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import recipes


class TimingSaves(recipes.Plugin):
    def attach(self, trainer, run):
        from transformers import TrainerCallback

        times, file = [], run.folder / "saves.json"

        class Noting(TrainerCallback):
            def on_save(self, *_, **__):
                times.append(trainer.checkpointer.seconds_to_save)
                file.write_text(json.dumps([times, run.config.checkpoint_minutes]))

        trainer.add_callback(Noting())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        short = ["train.max_steps=5", "train.save_steps=1", "dataset.eval_fraction=0", f"output_dir={scratch}/run"]
        recipes.train("sft", [*short, *sys.argv[1:]], plugins=[TimingSaves()])
        times, minutes = json.loads(Path(scratch, "run/saves.json").read_text())
        size = sum(file.stat().st_size for file in Path(scratch, "run/checkpoints").rglob("*") if file.is_file())
    share = statistics.mean(times) / (60 * minutes)
    print(f"a save takes {statistics.mean(times):.2f} s, {share:.2%} of {minutes:g} minutes; target 2%")
    print(f"after {len(times)} saves, checkpoints/ holds {size / 2**20:.0f} MiB")
    sys.exit(int(share >= 0.02))
