"""KTO, distillation and GRPO on two real ranks against one, and a run that goes on against an unbroken one."""

import json
from pathlib import Path

import pytest

from tests.support.forked import python
from tests.support.runs import (
    PLAIN_SGD,
    Result,
    assert_same_training,
    copy_as_unfinished,
    plugin,
    reference,
    torchrun,
    train_here,
)

# Four steps reach the short last one of an epoch, and have a point of the curve between them.
STEPS = [*PLAIN_SGD, "train.max_steps=4", "train.save_steps=2", "curve_points=1", "keep_optimizer=true"]
CASES = {
    "kto": ["kto", "train.beta=1", "train.retain=0.5"],
    "kto-full": ["kto", "adapter=none"],
    "distill": ["distill"],
    "distill-full": ["distill", "adapter=none", "teacher.replies=student"],
    "grpo": ["grpo", "train.beta=0.5", "train.top_p=0.9"],
    "grpo-full": ["grpo", "adapter=none", "train.beta=0.5", "train.loss_type=grpo"],
}
WITH_ADAPTERS = ["kto", "distill", "grpo"]
IN_FULL = [name for name in CASES if name not in WITH_ADAPTERS]


def arguments(unpaired_run, name):
    recipe, *settings = CASES[name]
    return [recipe, *unpaired_run[recipe], *STEPS, *settings]


@pytest.mark.slow_after(1)
@pytest.mark.processes
@pytest.mark.parametrize("names", [WITH_ADAPTERS, IN_FULL], ids=["lora", "full"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero3"])
def test_two_ranks_match_one(layout, names, unpaired_run, subtests):
    more = [f"parallel={layout}", "train.micro_batch_size=2"]
    commands = [[*arguments(unpaired_run, name), *more, f"output_dir={name}"] for name in names]
    python(*torchrun(2), "-m", "tests.support.many_runs", json.dumps(commands))
    for name in names:
        with subtests.test(name):
            two, one = Result(Path(name)), reference(*arguments(unpaired_run, name))
            assert (two.summary["parallel"], two.summary["world_size"]) == (layout, 2)
            assert_same_training(two, one)
            assert two.summary["drift"] == pytest.approx(one.summary["drift"], abs=1e-4)
            assert one.summary["eval_after"] != one.summary["eval_before"]


@pytest.mark.parametrize("name", ["kto", "distill-full", "grpo"])
def test_a_run_that_goes_on_ends_as_an_unbroken_one(unpaired_run, name):
    whole = reference(*arguments(unpaired_run, name))
    copy_as_unfinished(whole.folder, "cut", without="checkpoint-4")
    continued = train_here(CASES[name][0], "resume=cut", "allow_code=true")
    assert_same_training(continued, whole, 1e-6)
    assert continued.summary["verdict"]["text"] == whole.summary["verdict"]["text"]
    assert continued.summary["drift"] == pytest.approx(whole.summary["drift"])


@pytest.mark.slow
@pytest.mark.processes
def test_deepspeed_does_not_round_the_references_scores_to_16_bits(unpaired_run):
    more = ["parallel=zero2", "precision=bf16", "train.max_steps=1", *plugin("NoteFloatTypes")]
    commands = [[*arguments(unpaired_run, name), *more, f"output_dir={name}"] for name in ("kto", "grpo")]
    python(*torchrun(2), "-m", "tests.support.many_runs", json.dumps(commands))
    of_kto, of_grpo = (json.loads(Path(name, "types1.json").read_text()) for name in ("kto", "grpo"))
    assert of_kto == dict.fromkeys(["ref_logps", "ref_KL_logps"], "torch.float32")
    assert of_grpo == dict.fromkeys(["num_items_in_batch", "ref_per_token_logps", "advantages"], "torch.float32")
