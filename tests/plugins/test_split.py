"""What can be shown of `split` without two GPUs."""

import pytest
import torch
from accelerate import dispatch_model
from accelerate.utils import check_device_map
from transformers import AutoConfig, AutoModelForCausalLM

from plugins.parallel import misplaced
from plugins.parallel.split import map_of_layers
from recipes import Plugin, RunError, UserError
from recipes.config.compose import compose
from recipes.planning.machine import Machine
from tests.support.runs import PLAIN_SGD, assert_same_training, make_plan, reference, train_here


def skeleton(family, **settings):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_neo", "gemma2", "opt"])
def test_layers_are_spread_evenly_and_the_head_lies_with_the_embedding(family):
    model = skeleton(family)
    device_map = map_of_layers(model, range(4))

    check_device_map(model, device_map)
    layers = [device for name, device in device_map.items() if name.rpartition(".")[2].isdecimal()]
    counts = [layers.count(device) for device in range(4)]
    assert (layers == sorted(layers), sum(counts)) == (True, model.config.num_hidden_layers)
    assert max(counts) - min(counts) <= 1
    assert (next(iter(device_map.values())), device_map["lm_head"]) == (0, 0)


def test_more_devices_than_layers_are_refused():
    with pytest.raises(UserError, match="2 layers cannot be split over 3"):
        map_of_layers(skeleton("llama", num_hidden_layers=2), range(3))


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_the_hooks_that_move_tensors_between_devices_change_nothing(recipe, small_run):
    class Dispatch(Plugin):
        def adapt_model(self, model, run):
            base = model.get_base_model()
            dispatch_model(base, map_of_layers(base, ["cpu", "cpu"]), force_hooks=True)
            return model

    overrides = [*small_run[recipe], *PLAIN_SGD]
    assert_same_training(train_here(recipe, *overrides, plugins=[Dispatch()]), reference(recipe, *overrides))


def test_a_weight_that_is_not_where_the_layout_says_stops_the_run(small_run):
    class Stray(Plugin):
        def attach(self, trainer, run):
            trainer.when_ready.insert(0, lambda: setattr(trainer.model, "extra", torch.nn.Linear(1, 1, device="meta")))

    with pytest.raises(RunError, match=r"extra\.weight is on meta, not on cpu"):
        train_here("sft", *small_run["sft"], plugins=[Stray()])
    sharded = make_plan(compose("sft", ["parallel=fsdp"]), Machine())
    assert next(misplaced(torch.nn.Linear(1, 1), sharded, torch.device("cpu"))) == "weight is not sharded"
