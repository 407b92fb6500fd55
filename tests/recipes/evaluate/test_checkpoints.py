"""`checkpoint=` on runs that have not finished."""

import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from recipes.run_folder.opening import open_run
from tests.support.commands import answer, refusal
from tests.support.families import make_published
from tests.support.runs import PLAIN_SGD, copy_as_unfinished, train_here

TWO_SAVED = [
    *PLAIN_SGD,
    "train.max_steps=2",
    "train.save_steps=1",
    "curve_points=1",
    "keep_optimizer=true",
    "output_dir=whole",
]


def unfinished(whole):
    return copy_as_unfinished(whole.folder, Path("cut"), without="best-*")


@pytest.mark.parametrize(
    ("family", "more"),
    [("gemma3", ["adapter=none"]), ("qwen3_5_moe", ["adapter=none"]), ("gpt_oss", ["quantization=nf4"])],
)
def test_a_checkpoint_is_exported_as_the_finished_model_is(small_run, family, more):
    unfinished(
        train_here("sft", *small_run["sft"], f"model.name={make_published(Path('base'), family)}", *TWO_SAVED, *more)
    )
    exports = (answer("export", *named)["to"] for named in (["run=whole"], ["run=cut", "checkpoint=last"]))
    torch.testing.assert_close(*(load_file(Path(folder, "model.safetensors")) for folder in exports), atol=0, rtol=0)


def test_an_unfinished_run_is_scored_on_its_own_rows_and_its_checkpoint_outlives_training(small_run):
    whole = train_here(
        "sft", *small_run["sft"], *TWO_SAVED, "model.add_tokens=['<new>']", "dataset.system_prompt=<new>"
    )
    folder, curve = unfinished(whole), {entry["step"]: entry["eval_loss"] for entry in whole.metrics}
    assert "such as cut/checkpoints/checkpoint-2" in refusal("evaluate", "run=cut")
    for asked, step in (("1", 1), ("best", min(1, 2, key=curve.get))):
        found = answer("evaluate", "run=cut", f"checkpoint={asked}", "generate=0")
        assert found["metrics"]["loss"]["tuned"]["value"] == pytest.approx(curve[step], abs=1e-4)
    against = answer("evaluate", "run=whole", "against=cut/checkpoints/checkpoint-1", "generate=0")
    assert against["metrics"]["loss"]["base"]["value"] == pytest.approx(curve[1], abs=1e-4)

    with FileLock(folder / ".lock"):
        run = open_run({"run": "cut", "checkpoint": "2", "base": "", "allow_code": "false"})
        shutil.rmtree(folder / "checkpoints")
    torch.testing.assert_close(load_file(run.model_folder / "adapter_model.safetensors"), whole.weights)
    assert run.tuned_model.adapter_token_ids == (run.tokens().tokenizer.convert_tokens_to_ids("<new>"),)
    assert "has saved no weights yet" in refusal("chat", "run=cut", "checkpoint=last", "prompt=a")
