"""A run on images at work. Its rows all ask the same, so only the image can tell the answer."""

import base64
import functools
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import transformers

from tests.support.commands import answer, command, refusal
from tests.support.pictures import FAMILIES, picture, picture_run, plain_inputs, plain_processor, seeing_model
from tests.support.runs import reference, train_here
from tests.support.server import served
from tests.support.tiny import words, write_rows

ROWS = [{"prompt": "cat", "completion": words(n, 1 + n % 2), "images": [f"{n}.png"]} for n in range(4)]
ROWS += [{"prompt": "cat", "completion": "salt", "images": []}]
ANSWERS = [row["completion"] for row in ROWS]
BY_HEART = ["train.learning_rate=1e-2", "train.max_steps=40", "curve_points=0", "dataset.max_pixels=300"]


@functools.cache
def learnt(family):
    folder = Path(tempfile.mkdtemp(dir=os.environ["HF_DATASETS_CACHE"]))
    for number in range(4):
        picture(number).save(folder / f"{number}.png")
    rows = write_rows(folder / "rows.jsonl", ROWS)
    more = {"idefics3": ["adapter=none", "train.learning_rate=3e-3"], "qwen3_vl": ["adapter.vision=true"]}
    more["gemma3"] = ["adapter.vision=true", "adapter.modules_to_save=[lm_head]"]
    data = [f"dataset.path={rows}", f"dataset.eval_path={rows}", "dataset.eval_overlap=keep"]
    return reference("sft", f"model.name={seeing_model(family)}", *data, *BY_HEART, *more[family]), folder


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_evaluate_predict_chat_and_the_export_all_see_the_image(family):
    run, folder = learnt(family)
    scored = answer("evaluate", f"run={run.folder}", "max_new_tokens=8")
    assert [sample["tuned"].strip() for sample in scored["samples"]] == ANSWERS
    for side, of_run in (("base", "eval_before"), ("tuned", "eval_after")):
        assert scored["metrics"]["loss"][side]["value"] == pytest.approx(run.summary[of_run]["loss"], abs=1e-4)
    assert "[image: 16 x 16, " in scored["samples"][0]["prompt"]
    assert (run.folder / "report.html").read_text().count('<img src="data:image/jpeg;base64,') == 3 + 4

    asked = [{"prompt": "cat", "images": [str(folder / name) for name in row["images"]]} for row in ROWS]
    write_rows(Path("new.jsonl"), [*asked, {"prompt": "cat", "images": ["missing.png"]}])
    answer("predict", f"run={run.folder}", "dataset.path=new.jsonl", "to=out.jsonl")
    *answered, failed = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["prediction"].strip() for row in answered] == ANSWERS
    assert "there is no image" in failed["error"]

    assert answer("chat", f"run={run.folder}", "prompt=cat", f"image={folder}/1.png")["reply"].strip() == ANSWERS[1]

    answer("export", f"run={run.folder}", "to=merged")
    model = transformers.AutoModelForImageTextToText.from_pretrained("merged")
    without_video = {"video_processor": False} if family == "qwen3_vl" else {}
    processor = type(plain_processor(family)).from_pretrained("merged", **without_video)
    for row in ROWS:
        inputs = plain_inputs(processor, row, folder)
        reply = model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] : -1]
        assert processor.decode(reply).strip() == row["completion"]


@pytest.mark.processes
@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("idefics3", "gemma3"))]
)
def test_serve_takes_data_urls_at_once_and_opens_nothing(family):
    run, folder = learnt(family)

    def ask(url, **options):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "cat"}]
        return client.chat.completions.create(model="run", messages=[{"role": "user", "content": content}], **options)

    urls = [f"data:image/png;base64,{base64.b64encode((folder / f'{n}.png').read_bytes()).decode()}" for n in range(4)]
    with served(f"run={run.folder}") as client, ThreadPoolExecutor(4) as pool:
        assert [said.choices[0].message.content for said in pool.map(ask, urls)] == ANSWERS[:4]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(urls[1], stream=True)) == ANSWERS[1]
        for url, why in (
            (str(folder / "0.png"), "data URL"),
            (f"{client.base_url}models", "data URL"),
            (urls[0][:200], "damaged"),
        ):
            with pytest.raises(openai.BadRequestError, match=why):
                ask(url)


def test_labels_are_learnt_from_a_folder_and_given_to_a_folder():
    Path("data").mkdir()
    for number in range(8):
        picture(number % 2).save(f"data/{number}.png")
    Path("data/metadata.csv").write_text(
        "file_name,label\n" + "".join(f"{n}.png,{words(n % 2, 1)}\n" for n in range(8))
    )
    settings = [f"model.name={seeing_model('qwen3_vl')}", "dataset.path=data", "dataset.eval_fraction=0"]
    run = train_here("sft", *settings, *BY_HEART, "train.max_steps=15")
    Path("data/metadata.csv").unlink()
    answer("predict", f"run={run.folder}", "dataset.path=data", "to=out.jsonl")
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [(Path(row["image"]).name, row["prediction"]) for row in rows] == [
        (f"{n}.png", words(n % 2, 1)) for n in range(8)
    ]
    assert min(row["probability"] for row in rows) > 0.5
    assert "metadata.csv" in refusal("sft", *settings)


def test_a_run_is_scored_after_it_has_moved_with_its_images_and_not_after_one_has_changed():
    shutil.copytree(Path(picture_run("gemma3")[1].partition("=")[2]).parent, "before/data")
    os.chdir("before")
    data = ["dataset.path=data/rows.jsonl", "dataset.eval_path=data/held.jsonl"]
    run = train_here("dpo", *picture_run("gemma3"), *data, "output_dir=run").summary
    os.chdir("..")
    os.chdir(Path("before").rename("after"))
    scored = answer("evaluate", "run=run", "generate=0")["metrics"]["loss"]["tuned"]["value"]
    assert scored == pytest.approx(run["eval_after"]["loss"], abs=1e-4)
    picture(99).save("data/images/7-0.png")
    assert "has changed or gone" in " ".join(refusal("evaluate", "run=run").split())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_a_later_stage_on_text_still_takes_images_as_the_first_did(family, small_run):
    first, folder = learnt(family)
    later = train_here("sft", *small_run["sft"], f"model.name={first.folder}", "train.learning_rate=1e-6")
    asked = ["prompt=<image>\ncat", f"image={folder}/1.png"]
    assert answer("chat", f"run={later.folder}", *asked)["reply"].strip() == ANSWERS[1]
    answer("export", f"run={later.folder}", "to=merged")
    saved = (
        json.loads((one / "processor_config.json").read_text()) for one in (Path("merged"), first.folder / "model")
    )
    assert next(saved) == next(saved)


def test_a_command_that_leaves_images_out_says_so(small_run):
    run, folder = learnt("qwen3_vl")
    write_rows(Path("a.jsonl"), [{"prompt": "cat", "scan": f"{folder}/1.png"}])
    printed = command("predict", f"run={run.folder}", "dataset.path=a.jsonl", "to=b.jsonl")
    assert "dataset.columns.images" in "".join(printed)
    of_text = train_here("sft", *picture_run("qwen3_vl"), "dataset.images=ignore")
    for name, more in (("predict", "to=c.jsonl"), ("evaluate", "generate=0")):
        printed = command(name, f"run={of_text.folder}", f"dataset.path={folder}/rows.jsonl", more, "max_new_tokens=1")
        assert "images is passed over" in " ".join("".join(printed).split())
    everything = answer(
        "evaluate", f"run={run.folder}", f"dataset.path={folder}/rows.jsonl", "dataset.train_on=all", "max_new_tokens=1"
    )
    assert everything["samples"] == []


def test_what_takes_no_image_says_so(small_run):
    picture(0).save("a.png")
    of_text = reference("sft", *small_run["sft"])
    assert "takes only text" in " ".join(refusal("chat", f"run={of_text.folder}", "image=a.png", "prompt=cat").split())
    assert "vision tower" in " ".join(refusal("export", f"run={learnt('idefics3')[0].folder}", "format=gguf").split())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_counts_the_tower_and_its_tokens(family):
    model = transformers.AutoModelForImageTextToText.from_pretrained(seeing_model(family))
    beside_text = model.num_parameters() - model.get_decoder().num_parameters()
    beside_text -= model.lm_head.weight.numel() * (model.lm_head.weight is not model.get_input_embeddings().weight)
    text, frozen, trained = (
        answer("plan", *picture_run(family), *more) for more in (["dataset.images=ignore"], [], ["adapter.vision=true"])
    )
    assert (frozen["memory_gib"]["weights"] - text["memory_gib"]["weights"]) * 2**30 == pytest.approx(
        4 * beside_text, rel=0.02
    )
    assert text["tokens_per_pass"] < frozen["tokens_per_pass"]
    assert frozen["memory_gib"]["gradients"] < trained["memory_gib"]["gradients"]
