"""NF4 under FSDP, with `_foreach_copy_` as CUDA has it."""

import json
from pathlib import Path

import pytest

from tests.support import forked
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, plugin, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.processes]
# A layer without an adapter has weights of one dtype, and FSDP then copies them as numbers rather than as bytes.
RUN = [*PLAIN_SGD, "parallel=fsdp", "quantization=nf4", "precision=bf16", "train.max_steps=1"]
RUN += ["adapter.target_modules=[q_proj]", "adapter.layers_to_transform=[0]"]


def test_packed_weights_survive_a_copy_that_rewrites_16_bit_nans(small_run):
    run = ["sft", *small_run["sft"], *RUN]
    jobs = [[*run, "output_dir=cpu"], [*run, *plugin("RewritesNans", bits=16), "output_dir=cuda"]]
    forked.python(*torchrun(2), "-m", "tests.support.many_runs", json.dumps(jobs))
    assert_same_training(Result(Path("cuda")), Result(Path("cpu")), tolerance=0)


def test_a_copy_that_changes_them_stops_the_run(small_run):
    codes, said = forked.run(
        "sft", [*small_run["sft"], *RUN, "precision=fp32", *plugin("RewritesNans", bits=32)], ranks=2
    )
    assert codes == [1, 1]
    assert "changed the bytes of the 4-bit weight" in said
