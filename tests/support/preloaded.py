"""What the fork server does once, so that no process after it has to."""

import atexit
import gc
import importlib.util

from recipes.config.compose import compose
from recipes.models.hub import limit_hub_traffic
from recipes.run_folder.migrate import default_config
from tests.support import memos

MODULES = ["trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "bitsandbytes", "peft.tuners.lora.bnb"]
MODULES += ["transformers.models.llama.modeling_llama", "transformers.quantizers.base", "torch.distributed.run"]
MODULES += ["recipes.pipeline", "recipes.planning.memory", "recipes.data.split", "recipes.training.build"]
MODULES += ["recipes.training.fit", "recipes.methods.dpo.trainer", "plugins.fast.path"]
MODULES += ["peft.utils.transformers_weight_conversion", "rich._emoji_codes"]

limit_hub_traffic()
memos.install()
gc.disable()
for name in MODULES:
    importlib.import_module(name)
# What every run would work out again.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
if importlib.util.find_spec("deepspeed"):  # accelerate then imports it in every run
    importlib.import_module("deepspeed.ops").__compatible_ops__  # noqa: B018
for name in ("sft", "dpo"):
    compose(name)
default_config()
gc.freeze()  # accelerate collects garbage in every run, and going through these objects is a third of a tiny one
gc.enable()
atexit.register(gc.unfreeze)  # or Triton reports them as leaks
