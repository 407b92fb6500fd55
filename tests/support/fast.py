"""Tiny models of each family, and runs that keep their trainer and gradients."""

from dataclasses import dataclass, field

import torch
from transformers import TrainerCallback

from recipes import Plugin
from tests.support.runs import PLAIN_SGD, assert_same_training, train_here
from tests.support.tiny import make_model

_SHAPE = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": _SHAPE | {"sliding_window": 8},
    "qwen2": _SHAPE | _WINDOWS | {"use_sliding_window": True},
    "qwen3": _SHAPE,
    "gemma": _SHAPE,
    "gemma2": _SHAPE | _WINDOWS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _SHAPE | _WINDOWS,
    "gpt2": {"n_positions": 64, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neo": {
        "max_position_embeddings": 64,
        "window_size": 8,
        "attention_types": [[["global", "local"], 1]],
        "num_layers": 2,
    },
    "bloom": {},
}


def family_model(folder, family, **settings):
    return f"model.name={make_model(folder / family, family, **FAMILIES[family] | settings)}"


@dataclass(eq=False)
class Watch(Plugin):
    gradients: list = field(default_factory=list)

    def attach(self, trainer, run):
        self.trainer, gradients = trainer, self.gradients

        class Noting(TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, model, **_):
                gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})

        trainer.add_callback(Noting())


def watched(recipe, *overrides, plugins=()):
    watch = Watch()
    watch.result = train_here(recipe, *PLAIN_SGD, *overrides, "fresh=true", plugins=[*plugins, watch])
    return watch


def as_plain(recipe, *overrides, fast=(), plugins=()):
    """A run on the fast path, once it has been seen to give the plain path's figures, gradients and weights."""
    plain = watched(recipe, *overrides, "speed=off", "train.pad_to_multiple_of=1", "output_dir=plain")
    ours = watched(recipe, *overrides, *fast, "output_dir=fast", plugins=plugins)
    assert_same_training(ours.result, plain.result)
    assert ours.gradients[-1]
    torch.testing.assert_close(ours.gradients, plain.gradients, atol=1e-5, rtol=1e-4)
    return ours


def also(*parts):
    """Overrides that ask for parts which a CPU would not get."""
    return ["plugins.speed._target_=tests.support.probes.MoreParts", f"+plugins.speed.parts=[{','.join(parts)}]"]
