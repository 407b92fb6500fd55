"""SFT and DPO on rows with images, against the plain processor and model, one rank and an unbroken run."""

import json
import threading
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from recipes.core.plugin import Plugin
from recipes.images.vision import Vision
from tests.support import forked
from tests.support.commands import answer, refusal
from tests.support.pictures import FAMILIES, picture_run, plain_log_probs, plain_processor, seeing_model, write_pictures
from tests.support.runs import (
    PLAIN_DPO,
    PLAIN_SGD,
    Result,
    assert_same_training,
    plugin,
    reference,
    torchrun,
    train_here,
)

STEPS = [*PLAIN_SGD, "train.max_steps=4", "train.save_steps=2", "curve_points=0"]
TOWERS = ("vision_model", "connector", "visual", "vision_tower", "multi_modal_projector")


def plain_model(family):
    return AutoModelForImageTextToText.from_pretrained(seeing_model(family))


def of_towers(weights):
    return {name: weight for name, weight in weights.items() if set(name.split(".")) & set(TOWERS)}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_rows_first_loss_is_the_plain_models(family, tmp_path):
    file, rows = write_pictures(tmp_path, [1, 2, 0, 1])
    model, processor = plain_model(family), plain_processor(family)
    expected = [-plain_log_probs(model, processor, row, tmp_path, row["chosen"]).detach() for row in rows]
    settings = [f"model.name={seeing_model(family)}", f"dataset.path={file}", "dataset.eval_fraction=0"]

    one_by_one = train_here("sft", *settings, "train.batch_size=1", "train.learning_rate=0", "train.max_steps=4")
    assert sorted(one_by_one.losses) == pytest.approx(sorted(row.mean().item() for row in expected), abs=1e-4)
    for speed in ("auto", "off"):
        together = train_here("sft", *settings, "train.max_steps=1", f"speed={speed}", f"output_dir={speed}")
        assert together.losses == pytest.approx([torch.cat(expected).mean().item()], abs=1e-4)
    on = one_by_one.summary["fast_path"]["on"]
    assert on == ["padding-free", "attention by row"] * (family != "gemma3") + ["fused LoRA"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_of_dpo_with_the_tower_is_that_of_plain_pytorch(family, tmp_path):
    file, rows = write_pictures(tmp_path, [1, 0, 2])
    settings = [f"model.name={seeing_model(family)}", f"dataset.path={file}", "dataset.eval_fraction=0"]
    run = train_here("dpo", *settings, *PLAIN_SGD, "train.max_steps=1", "adapter=none", "adapter.vision=true")
    model, processor = plain_model(family), plain_processor(family)
    chosen, rejected = (
        [plain_log_probs(model, processor, row, tmp_path, row[side]) for row in rows] for side in ("chosen", "rejected")
    )
    gaps = torch.stack([good.sum() - bad.sum() for good, bad in zip(chosen, rejected, strict=True)])
    sigmoid = -torch.nn.functional.logsigmoid(0.1 * (gaps - gaps.detach())).mean()
    (sigmoid - torch.cat(chosen).mean()).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    ours = AutoModelForImageTextToText.from_pretrained(run.folder / "model").state_dict()
    torch.testing.assert_close(ours, model.state_dict(), atol=1e-5, rtol=0)
    before = of_towers(plain_model(family).state_dict())
    assert max((ours[name] - weight).abs().max() for name, weight in before.items()) > 1e-4


def test_wrong_positions_are_caught_at_start_up(monkeypatch):
    right = reference("sft", *picture_run("qwen3_vl"), *STEPS)
    monkeypatch.setattr("plugins.fast.padding_free._joined_vision_inputs", lambda *inputs: {"position_ids": inputs[-1]})
    run = train_here("sft", *picture_run("qwen3_vl"), *STEPS)
    assert run.summary["fast_path"]["on"] == ["fused LoRA"]
    assert_same_training(run, right)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_towers_are_adapted_only_when_asked(family):
    assert not of_towers(reference("sft", *picture_run(family), *STEPS).weights)
    run = reference("sft", *picture_run(family), *STEPS, "adapter.vision=true")
    learnt = {
        part
        for name, weight in run.weights.items()
        if "lora_A" not in name and weight.any()
        for part in name.split(".")
    }
    assert learnt & set(TOWERS) == {
        part for name in plain_model(family).state_dict() for part in name.split(".")
    } & set(TOWERS)

    file = Path(picture_run(family)[2].partition("=")[2])
    model = PeftModel.from_pretrained(plain_model(family), run.folder / "model")
    rows = map(json.loads, file.read_text().splitlines())
    scores = [plain_log_probs(model, plain_processor(family), row, file.parent, row["chosen"]) for row in rows]
    assert run.summary["eval_after"]["loss"] == pytest.approx(-torch.cat(scores).mean().item(), abs=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("more", [[], ["adapter.vision=true", "adapter.target_modules=[o_proj]"]])
def test_nf4_leaves_the_tower_alone(more):
    class Look(Plugin):
        def adapt_model(self, model, run):
            kinds = [
                {type(module).__name__ for module in part.modules()} for part in (*model.vision_towers.values(), model)
            ]
            assert ["Linear4bit" in kind for kind in kinds] == [False, True]
            return model

    run = train_here("sft", *picture_run("qwen3_vl"), "quantization=nf4", *more, plugins=[Look()])
    assert bool(of_towers(run.weights)) == bool(more)
    scored = answer("evaluate", f"run={run.folder}", "generate=0")["metrics"]["loss"]["tuned"]["value"]
    assert scored == pytest.approx(run.summary["eval_after"]["loss"], abs=1e-4)


CASES = {
    "idefics3": ["sft", "idefics3"],
    "qwen": ["sft", "qwen3_vl"],
    "gemma-tower": ["sft", "gemma3", "adapter.vision=true"],
    "qwen-dpo-tower": ["dpo", "qwen3_vl", "adapter.vision=true"],
    "idefics3-dpo-full": ["dpo", "idefics3", "adapter=none"],
    "idefics3-full-tower": ["sft", "idefics3", "adapter=none", "adapter.vision=true"],
}


def arguments(name):
    recipe, family, *settings = CASES[name]
    return [recipe, *picture_run(family), *STEPS, *settings]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_ranks_match_one_also_where_one_has_no_image(layout, subtests):
    """With a row in each micro-batch, and three rows of seven with images, one rank's often has none."""
    more = [f"parallel={layout}", "train.micro_batch_size=1"]
    commands = [[*arguments(name), *more, f"output_dir={name}"] for name in CASES]
    forked.python(*torchrun(2), "-m", "tests.support.many_runs", json.dumps(commands))
    for name in CASES:
        with subtests.test(name):
            two = Result(Path(name))
            assert (two.summary["parallel"], two.summary["world_size"]) == (layout, 2)
            assert_same_training(two, reference(*arguments(name)))


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(("name", "layout", "ranks"), [("qwen", "single", 1), ("qwen-dpo-tower", "fsdp", 2)])
def test_a_killed_run_ends_as_an_unbroken_one(name, layout, ranks):
    recipe, *settings = arguments(name)
    settings += [*plugin("Mishap"), f"parallel={layout}", "output_dir=run"]
    Path("mishap").write_text("SIGKILL stepping 4")
    assert set(forked.run(recipe, settings, ranks)[0]) != {0}
    Path("mishap").unlink()
    codes, printed = forked.run(recipe, ["resume=run", "allow_code=true"], ranks)
    assert (set(codes), "checkpoint-2" in printed) == ({0}, True), printed
    assert_same_training(Result(Path("run")), reference(*arguments(name)), 1e-6 if ranks == 1 else 1e-4)


@pytest.mark.slow
def test_a_text_stage_and_a_stage_on_images_keep_the_towers_adapter(small_run):
    first = reference(*arguments("gemma-tower"))
    second = train_here("sft", *small_run["sft"], f"model.name={first.folder}", "train.max_steps=1")
    torch.testing.assert_close(of_towers(second.weights), of_towers(first.weights))
    third = train_here("dpo", PLAIN_DPO, *picture_run("gemma3"), f"model.name={first.folder}", "train.max_steps=1")
    assert third.losses == pytest.approx([0.6931], abs=1e-4)
    assert third.weights.keys() == first.weights.keys()


def test_the_next_steps_images_are_decoded_in_another_thread(monkeypatch):
    usual, threads = Vision.inputs, set()
    monkeypatch.setattr(Vision, "inputs", lambda *inputs: threads.add(threading.current_thread()) or usual(*inputs))
    train_here("sft", *picture_run("idefics3"), "speed=off")
    assert threads - {threading.main_thread()}


def test_a_plugins_metric_sees_the_images():
    class Loss(Plugin):
        def attach(self, trainer, run):
            trainer.row_metrics["own"] = lambda logits, labels: torch.nn.functional.cross_entropy(
                logits, labels, reduction="none"
            )

    expected = reference(*arguments("qwen")).summary["eval_before"]["loss"]
    for recipe in ("sft", "dpo"):
        run = train_here(recipe, *picture_run("qwen3_vl"), "train.max_steps=1", plugins=[Loss()])
        assert run.summary["eval_before"]["own"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "settings", "expected"),
    [
        ("kto", [], "kto takes none"),
        ("sft", ["train.packing=true"], "train.packing cannot place"),
        ("sft", ["parallel=zero3", "devices=2"], "zero3 cannot take images"),
        ("sft", ["parallel=zero2", "devices=2", "adapter.vision=true"], "zero2 cannot train a vision tower"),
        ("sft", ["parallel.context=2", "devices=2"], "an image stays whole"),
        ("sft", ["dataset.images=ignore", "adapter.vision=true"], "would learn nothing"),
    ],
)
def test_what_cannot_take_images_is_refused(recipe, settings, expected):
    assert expected in " ".join(refusal(recipe, *picture_run("idefics3"), *settings).split())
