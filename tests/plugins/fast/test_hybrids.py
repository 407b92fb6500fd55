"""Models that mix tokens by more than plain attention train without padding, and as the plain path does."""

from pathlib import Path

import pytest
import torch
from transformers.models.lfm2 import modeling_lfm2

from plugins.fast.parts import Part
from plugins.fast.varlen import Varlen
from recipes import UserError
from tests.support.families import make_published
from tests.support.fast import also, as_plain, watched
from tests.support.runs import assert_same_training

BY_ROW = {Part.PADDING_FREE, Part.ATTENTION}


def run_of(small_run, recipe, family):
    """Return the overrides for a run of two steps on a tiny model of this family."""
    model = make_published(Path("base"), family, initializer_range=0.1)
    settings = ["train.max_steps=2", "train.router_aux_loss_coef=0", "model.train_end_token=false"]
    return [*small_run[recipe], f"model.name={model}", *settings]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "recipe", "adapter"),
    [
        ("qwen3_5", "dpo", "lora"),
        ("lfm2", "dpo", "none"),
        ("granitemoehybrid", "sft", "none"),
        ("nemotron_h", "sft", "lora"),
        ("gpt_oss", "sft", "none"),
    ],
)
def test_it_attends_by_row_and_has_the_plain_gradients(family, recipe, adapter, small_run):
    path = as_plain(recipe, *run_of(small_run, recipe, family), f"adapter={adapter}").trainer.fast_path
    assert path.on >= BY_ROW
    if recipe == "dpo":
        assert Part.SHARED in path.on

    why_no_kernels = path.report()["off"].get("recurrent kernels")
    if family == "gpt_oss":  # it has attention sinks, but no recurrent layers
        assert why_no_kernels is None
    else:
        assert why_no_kernels == "it needs a CUDA GPU"


def test_packed_rows_stay_apart_or_are_refused(small_run):
    run = [*run_of(small_run, "sft", "qwen3_5"), "train.batch_size=16", "train.max_steps=1"]
    packed, alone = (watched("sft", *run, f"train.packing={packs}") for packs in ("true", "false"))
    assert "seq_lengths" in packed.trainer.run.data.train.column_names
    torch.testing.assert_close(packed.gradients, alone.gradients, atol=1e-5, rtol=1e-4)
    with pytest.raises(UserError, match="lets packed rows see each other"):
        watched("sft", *run, "train.packing=true", "speed=off")


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_a_kernel_library_is_told_where_rows_begin(recipe, small_run, monkeypatch):
    plain = modeling_lfm2.causal_conv1d_fn
    marked = []

    def of_the_library(states, *arguments, seq_idx=None, activation=None, **_):
        if seq_idx is None:
            return plain(states, *arguments, activation=activation)
        marked.append(seq_idx.dtype)
        rows = states.split(seq_idx[0].bincount().tolist(), 2)
        return torch.cat([plain(row, *arguments, activation=activation) for row in rows], 2)

    run = run_of(small_run, recipe, "lfm2")
    without = watched(recipe, *run, *also("RECURRENT"))
    assert without.trainer.fast_path.on >= BY_ROW
    assert "without `causal_conv1d`" in without.result.summary["fast_path"]["off"]["recurrent kernels"]

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", of_the_library)
    having = watched(recipe, *run, *also("RECURRENT"))
    assert having.trainer.fast_path.on >= BY_ROW | {Part.RECURRENT, Part.SHARED}
    assert set(marked) == {torch.int32}
    assert_same_training(having.result, without.result)


def test_groups_hold_rows_of_similar_length():
    lengths = torch.tensor([3, 30, 10, 28, 9, 2])
    is_real = torch.arange(30) < lengths[:, None]
    layout = Varlen(is_real.long(), (torch.arange(30) == 0).expand(6, 30), is_real, shares=False)
    groups, places = layout.in_groups(torch.device("cpu"), at_once=False)
    assert [group.shape for group in groups] == [(2, 30), (2, 10), (2, 3)]
    assert torch.cat([group.flatten() for group in groups])[places].tolist() == list(range(82))
