"""What a GPU would run, as far as a CPU can: Triton's interpreter and compiler, and a stand-in for the flash kernel."""

import math
from pathlib import Path

import pytest
import torch
from torch.nn.attention.varlen import AuxRequest

from plugins.fast.parts import Part
from tests.support.families import make_published
from tests.support.fast import also, as_plain, family_model, watched
from tests.support.runs import PLAIN_DPO, python
from tests.support.standin.cuda_only import attention_by_rows

pytest.importorskip("triton")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "adapter"), [("llama", "lora"), ("qwen3", "none"), ("gemma3_text", "lora"), ("gemma2", "none")]
)
def test_the_kernels_train_as_the_plain_path_does(family, adapter, small_run, tmp_path, monkeypatch):
    from plugins.fast import kernels

    launched = set()
    launch = kernels._launch

    def note_and_launch(kernel, *arguments, **options):
        launched.add(kernel.fn.__name__)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(kernels, "_launch", note_and_launch)
    model = family_model(tmp_path, family, hidden_size=48, head_dim=12)  # sizes that fill no block
    overrides = [*small_run["sft"], model, f"adapter={adapter}", "train.max_steps=2", "dataset.eval_fraction=0"]
    assert Part.KERNELS in as_plain("sft", *overrides, fast=also("KERNELS")).trainer.fast_path.on
    assert launched == {"_norm", "_norm_back", "_rotate", "_gate"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", ["adapter.target_modules=[q_proj,v_proj,up_proj]", "quantization.double_quant=false"]),
        ("llama", ["adapter.rank_pattern={k_proj:8,down_proj:4}"]),
    ],
)
def test_the_adapter_rides_in_the_unpacked_weight(family, settings, small_run, tmp_path):
    overrides = [*small_run["sft"], family_model(tmp_path, family), "quantization=nf4", *settings, "train.max_steps=2"]
    assert {Part.KERNELS, Part.LORA} <= as_plain("sft", *overrides, fast=also("KERNELS")).trainer.fast_path.on


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
def test_unpacking_gives_what_bitsandbytes_does(nested, storage):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    from plugins.fast import kernels

    weight = torch.randn(150, 192)
    b = torch.randn(150, 16)
    out = torch.full((150, 320), torch.nan)[:, :272]
    packed, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=nested, quant_storage=storage)
    kernels.unpack(packed, state, out, b=b, b_start=56)
    expected = torch.cat([dequantize_4bit(packed, state), torch.zeros(150, 56), b, torch.zeros(150, 8)], 1)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_cast_scales_rows_or_columns_and_lays_them_out_anew(transposed):
    from plugins.fast import kernels

    # The output is in fp16, since the interpreter rounds to FP8 in a way of its own.
    x = torch.randn(70, 130)
    if transposed:
        scales = torch.rand(1, 130) + 0.5
        out = torch.empty(130, 70, dtype=torch.half).T
    else:
        scales = torch.rand(70, 1) + 0.5
        out = torch.empty(70, 130, dtype=torch.half)
    kernels.cast(x, scales, out)
    torch.testing.assert_close(out, (x / scales).half())


@pytest.mark.slow
@pytest.mark.processes
def test_the_kernels_compile_for_gpus_and_store_whole_vectors(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET")
    printed = python("-m", "tests.support.compile_kernels", env={"TRITON_CACHE_DIR": str(tmp_path)}).stdout.split()
    names, bits = zip(*(line.split(":") for line in printed), strict=True)
    assert {"_norm@75", "_norm_back@90", "_rotate@75", "_gate@90", "_unpack@75", "_cast@90"} <= set(names)
    assert min(map(int, bits)) >= 64


def flash_of_torch_2_11(query, key, value, query_edges, key_edges, longest_query, longest_key, *, scale, window_size):
    """Stand in for the flash kernel of torch 2.11, which takes no grouped heads."""
    assert query.shape[1] == key.shape[1]
    return flash(
        query, key, value, query_edges, key_edges, longest_query, longest_key, scale=scale, window_size=window_size
    )


def flash(query, key, value, query_edges, key_edges, longest_query, longest_key, *, scale, window_size, **more):
    """Stand in for torch's flash kernel, and check the arguments that it would rely on."""
    assert query_edges.dtype == torch.int32
    assert query_edges.diff().max() == longest_query
    assert key_edges.diff().max() == longest_key
    assert more.get("enable_gqa") or query.shape[1] == key.shape[1]
    return attention_by_rows(query, key, value, query_edges, key_edges, scale, window_size, "return_aux" in more)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kernel", [flash, flash_of_torch_2_11])
def test_flash_attention_is_told_of_rows_windows_and_shared_prompts(kernel, small_run, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    monkeypatch.setattr("plugins.fast.path.check_flash", lambda *_: None)
    run = as_plain("dpo", *small_run["dpo"], family_model(tmp_path, "gemma3_text"), fast=also("FLASH"))
    assert {Part.FLASH, Part.SHARED} <= run.trainer.fast_path.on


def test_flash_attention_serves_a_model_with_sinks(small_run, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", flash)
    monkeypatch.setattr("plugins.fast.path.check_flash", lambda *_: None)
    model = f"model.name={make_published(Path('base'), 'gpt_oss', initializer_range=0.2)}"
    run = [*small_run["sft"], model, "adapter=none", "train.router_aux_loss_coef=0", "train.max_steps=2"]
    assert Part.FLASH in as_plain("sft", *run, fast=also("FLASH")).trainer.fast_path.on


def test_torchs_flash_kernel_takes_our_arguments():
    from plugins.fast.attention import _flash
    from plugins.fast.varlen import Varlen

    rows = torch.tensor([[1] * 9 + [2], [1] * 9 + [3]])
    layout = Varlen(rows, (torch.arange(10) == 0).expand(2, 10), rows > 0, shares=True)
    query = torch.empty(11, 4, 16, device="meta")
    key = torch.empty(20, 2, 16, device="meta")
    assert _flash(query, key, key, layout, 0.25, window=4).shape == query.shape
    _, lse = _flash(query, key, key, layout, 0.25, window=4, return_aux=AuxRequest(lse=True))
    assert lse.shape == (4, 11)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_fp8_stays_near_and_dpos_reference_is_in_fp8_too(quantization, small_run):
    overrides = [*small_run["dpo"], PLAIN_DPO, f"quantization={quantization}", "train.max_steps=1"]
    exact, rounded = watched("dpo", *overrides), watched("dpo", *overrides, *also("FP8"))
    assert rounded.result.losses[0] == pytest.approx(math.log(2), abs=1e-6)
    ours, theirs = (torch.cat([g.flatten() for g in run.gradients[0].values()]) for run in (rounded, exact))
    assert 0.01 < (ours - theirs).norm() / theirs.norm() < 0.3
