"""Images as people have them, and what is wrong with some."""

import base64
import functools
import http.server
import io
import json
import os
import shutil
import threading
from pathlib import Path

import datasets
import numpy
import pandas
import pytest
from PIL import Image

from recipes.config.compose import compose
from recipes.core.errors import UserError
from recipes.core.run import NO_LOSS
from recipes.data.cache import cache_root
from recipes.data.prepare import prepare_data
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.images import decoding, locator
from recipes.images.locator import pixels_of
from recipes.images.references import BadImage, images_of
from recipes.models.base_model import resolve_model
from tests.support.commands import answer, command, refusal
from tests.support.pictures import FAMILIES, picture, plain_inputs, plain_processor, seeing_model, write_pictures
from tests.support.runs import python, train_here
from tests.support.tiny import write_rows


def prepared(*overrides, family="qwen3_vl", kind=COMPLETIONS, table=None):
    config = compose("sft", [f"model.name={seeing_model(family)}", "dataset.eval_fraction=0", *overrides])
    return prepare_data(config, resolve_model(config.model), {}, kind, table=table)


def saved(image, kind="PNG", **options):
    """Return a Pillow image as the bytes of a file of this kind."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def chat_with(*content):
    """Return a chat in which the user sends these parts and the assistant answers "red"."""
    return [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "red"}]


PNG = saved(picture(1))
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
TEXT = {"type": "text", "text": "cat"}
ROW = {"prompt": "cat", "completion": "red"}
SHAPES = {
    "a path": ROW | {"image": "pictures/a.png"},
    "as Windows writes it": ROW | {"Image Path": " pictures\\a.png "},
    "a list": ROW | {"images": ["pictures/a.png"]},
    "a list as text": ROW | {"images": "['pictures/a.png']"},
    "metadata": ROW | {"file_name": "pictures/a.png"},
    "base64": ROW | {"image": BASE64},
    "LLaVA": {
        "image": "pictures/a.png",
        "conversations": [{"from": "human", "value": "<image>\ncat"}, {"from": "gpt", "value": "red"}],
    },
    "ShareGPT": {"images": ["pictures/a.png"], "instruction": "<image>cat", "output": "red"},
    "TRL": {"images": ["pictures/a.png"], "messages": chat_with({"type": "image", "text": None}, TEXT)},
    "transformers": {"messages": chat_with({"type": "image", "path": "pictures/a.png"}, TEXT)},
    "in a part and a column": {
        "image": "pictures/a.png",
        "messages": chat_with({"type": "image", "image": "pictures/a.png"}, TEXT),
    },
    "a text and its answer": {"image": "pictures/a.png", "text": "cat", "answer": "red"},
    "OpenAI": {"messages": chat_with({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, TEXT)},
    "Responses": {"messages": chat_with({"type": "input_image", "image_url": URL}, TEXT)},
    "Anthropic": {"messages": chat_with({"type": "image", "source": {"type": "base64", "data": BASE64}}, TEXT)},
    "Gemini": {
        "contents": [
            {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "cat"}]},
            {"role": "model", "parts": [{"text": "red"}]},
        ]
    },
    "Ollama": {"messages": [{"role": "user", "content": "cat", "images": [BASE64]}, chat_with()[1]]},
}


@pytest.fixture
def folder():
    Path("data/pictures").mkdir(parents=True)
    Path("data/pictures/a.png").write_bytes(PNG)
    return Path("data")


def assert_is_the_row(data, count=1):
    """Check that each of `count` rows has the tokens that the plain processor gives `ROW` with the test image."""
    Path("a.png").write_bytes(PNG)
    expected = plain_inputs(plain_processor("qwen3_vl"), {"prompt": "cat", "images": ["a.png"]}, Path(), "red")
    assert (len(data.train), data.warnings) == (count, ())
    for row in data.train:
        assert row["input_ids"] == expected.input_ids[0, :-1].tolist()
        assert [pixels_of(image).tobytes() for image in images_of(row)] == [picture(1).tobytes()]


def is_copied(data):
    """Return whether the images were copied into the cache, and check that a note says so exactly if they were."""
    copied = {Path(image.file).is_relative_to(cache_root()) for row in data.train for image in images_of(row)}
    assert copied == {any("copied into the cache" in note for note in data.notes)}
    return copied.pop()


def test_every_shape_is_the_same_row(folder):
    data = prepared(f"dataset.path={write_rows(folder / 'rows.jsonl', SHAPES.values())}")
    assert_is_the_row(data, len(SHAPES))
    assert not is_copied(data)


@pytest.mark.parametrize(
    "name", ["a.csv", "a.json", "a.jsonl", "a.parquet", "a.feather", "hub", "a.jsonl.gz", "a.xlsx"]
)
def test_images_inside_a_file_are_read_where_they_are_or_else_copied_with_a_note(name):
    frame = pandas.DataFrame([{"prompt": "other", "completion": "blue", "image": None}] * 20 + [ROW | {"image": URL}])
    binary = frame.assign(image=[None] * 20 + [{"bytes": PNG, "path": "gone.png"}])
    write = {
        "csv": frame.to_csv,
        "json": functools.partial(frame.to_json, orient="records", indent=2),  # which escapes slashes
        "jsonl": functools.partial(frame.to_json, orient="records", lines=True),
        "parquet": functools.partial(binary.to_parquet, row_group_size=11),
        "feather": functools.partial(binary.to_feather, chunksize=11),
        "hub": datasets.Dataset.from_pandas(binary).cast_column("image", datasets.Image()).save_to_disk,
        "xlsx": frame.to_excel,
    }
    write[name.removesuffix(".gz").rpartition(".")[2]](name)
    data = prepared(f"dataset.path={name}")
    assert [pixels_of(image).tobytes() for row in data.train for image in images_of(row)] == [picture(1).tobytes()]
    assert is_copied(data) == name.endswith((".gz", ".xlsx"))


def test_a_row_group_that_would_be_slow_to_read_is_copied(monkeypatch):
    monkeypatch.setattr(locator, "LARGEST_ROW_GROUP", 100)
    pandas.DataFrame([ROW | {"image": PNG}]).to_parquet("a.parquet")
    data = prepared("dataset.path=a.parquet")
    assert_is_the_row(data)
    assert is_copied(data)


def test_a_table_that_can_be_read_only_once_may_hold_pillows_images():
    assert_is_the_row(prepared(table=iter([ROW | {"image": picture(1)}])))


@pytest.mark.parametrize(
    ("table", "more", "question"),
    [
        ("file_name,text\n{},red\n", [], ""),
        ("file_name;label\n{};red\n", [], ""),
        ("file_name,caption\n{},red\n", ["dataset.prompt=Say <image> now"], "Say  now"),
        ("scan,question,answer\n{},cat,red\n", ["dataset.columns.images=scan"], "cat"),
    ],
)
def test_a_folder_of_pictures_with_a_metadata_file(folder, table, more, question):
    (folder / "metadata.csv").write_text(table.format("pictures/a.png"))
    shown = answer("preview", f"model.name={seeing_model('idefics3')}", "dataset.path=data", *more)
    (row,) = shown["rows"]
    assert (row["trained"], shown["warnings"]) == (" red<end_of_utterance>", [])
    before, *_, after = row["text"].split("<fake_token_around_image>")
    assert (before + after).removeprefix("<|im_start|>User:").partition("<end")[0].strip() == question
    assert row["images"] == [
        {"name": "pictures/a.png", "width": 24, "height": 24, "tokens": row["images"][0]["tokens"]}
    ]
    assert not any("not read" in note for note in shown["notes"])


def test_a_parts_index_chooses_its_image(tmp_path):
    names = write_pictures(tmp_path, [2])[1][0]["images"]
    parts = ({"type": "image", "index": index} for index in (1, 0))
    write_rows(Path("a.jsonl"), [{"images": names, "messages": chat_with(*parts, TEXT)}] * 2)
    assert [image.name for image in images_of(prepared("dataset.path=a.jsonl").train[0])] == names[::-1]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.csv": "file_name,question,answer\npictures/a.png,cat,red\na.pdf,dog,red"}, "learnt without one"),
        ({"a.csv": "image,question,answer\npictures/a.png,,red"}, "the question is empty"),
        ({"pictures/a.txt": "red", "b.txt": "blue", "b.jpg": ""}, "an image beside it"),
    ],
)
def test_an_image_or_a_question_that_may_be_lost_is_a_warning(folder, files, expected):
    for name, text in files.items():
        (folder / name).write_text(text)
    assert [expected in warning for warning in prepared("dataset.path=data").warnings] == [True]


def test_paths_that_start_from_another_folder_are_found_by_the_setting_that_is_advised(folder):
    write_rows(folder / "a.jsonl", [ROW | {"image": "data/pictures/a.png"}])
    with pytest.raises(UserError, match="It is found with") as refused:
        prepared("dataset.path=data/a.jsonl")
    assert_is_the_row(prepared("dataset.path=data/a.jsonl", str(refused.value).rpartition(" ")[2]))


def test_oumis_parts_have_their_image_as_content(folder):
    def write(kind, source):
        write_rows(folder / "a.jsonl", [{"messages": chat_with({"type": kind, "content": source}, TEXT)}])

    write("image_path", "pictures/a.png")
    assert_is_the_row(prepared("dataset.path=data/a.jsonl"))
    write("image_url", "https://pictures.invalid/a.png")
    with pytest.raises(UserError, match=r"dataset\.images=fetch"):
        prepared("dataset.path=data/a.jsonl")


def test_a_question_under_an_unknown_name_is_not_lost(folder):
    (folder / "a.csv").write_text("image,Frage,answer\npictures/a.png,Was?,red")
    with pytest.raises(UserError, match=r"'dataset.prompt=\{Frage\}'  it is the question"):
        prepared("dataset.path=data")
    data = prepared("dataset.path=data", "dataset.prompt={Frage}")
    assert "Was?" in data.tokenizer.decode(data.train[0]["input_ids"])
    assert len(images_of(data.train[0])) == 1


def test_a_file_name_that_is_no_image_leaves_text_as_text(tiny_model):
    write_rows(Path("a.jsonl"), [{"file_name": "a.txt", "text": "an <image> tag"}, {"image": None, "text": "red"}])
    assert answer("preview", f"model.name={tiny_model}", "dataset.path=a.jsonl")["format"] == "text"


@pytest.mark.parametrize("family", FAMILIES)
def test_no_token_of_an_image_has_loss_and_no_row_ends_inside_one(folder, family):
    image = {"type": "image", "path": "pictures/a.png"}
    chat = [*chat_with(TEXT, image), *chat_with(image, TEXT)]
    write_rows(folder / "rows.jsonl", [{"messages": chat}])
    data = prepared("dataset.path=data/rows.jsonl", "dataset.train_on=all", family=family)
    (whole,) = data.train
    first, _ = images_of(whole)
    learnt = data.tokenizer.decode([label for label in whole["labels"] if label != NO_LOSS])
    assert (learnt.count("cat"), learnt.count("red")) == (2, 2)
    assert not any(word in learnt for word in ("image", "vision", "img", "row_"))

    inside = len(whole["input_ids"]) - whole["input_ids"][::-1].index(data.vision.feature_id) - 1
    (cut,) = prepared(
        "dataset.path=data/rows.jsonl",
        "dataset.train_on=all",
        f"dataset.max_length={inside}",
        "dataset.long_replies=cut",
        family=family,
    ).train
    assert images_of(cut) == [first]
    assert cut["input_ids"].count(data.vision.feature_id) == data.vision.expansion(first).features


@pytest.mark.parametrize("family", FAMILIES)
def test_images_go_with_tools_thoughts_and_a_template_for_text(folder, family):
    chat = [chat_with(TEXT)[0], {"role": "assistant", "content": "red", "reasoning_content": "hmm"}]
    write_rows(
        folder / "rows.jsonl", [{"messages": chat, "image": "pictures/a.png"}, ROW | {"image": "pictures/a.png"}]
    )
    for more in ([], ["model.chat_template=chatml"]):
        data = prepared("dataset.path=data/rows.jsonl", "dataset.system_prompt=salt", *more, family=family)
        asked = [{"role": "system", "content": "salt"}, chat_with({"type": "image"}, TEXT)[0]]
        at_inference = data.tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        for row in data.train:
            assert data.tokenizer.decode(row["input_ids"]).startswith(
                data.vision.expand_image_tokens(at_inference, images_of(row))
            )
            assert data.vision.feature_id in row["input_ids"]
        assert "hmm" in data.tokenizer.decode(data.train[0]["input_ids"])


def test_max_pixels_bounds_the_tokens_or_says_that_it_cannot(folder):
    picture(0, (200, 200)).save(folder / "large.png")
    write_rows(folder / "rows.jsonl", [ROW | {"image": "large.png"}])

    def features(family, *more):
        data = prepared("dataset.path=data/rows.jsonl", *more, family=family)
        return data.train[0]["input_ids"].count(data.vision.feature_id), len(data.warnings)

    assert [features(family) for family in FAMILIES] == [(20, 0), (25, 0), (4, 0)]
    assert [features(family, "dataset.max_pixels=256") for family in FAMILIES] == [(4, 0), (4, 0), (4, 1)]
    with pytest.raises(UserError, match=r"A lower dataset\.max_pixels"):
        prepared("dataset.path=data/rows.jsonl", "dataset.max_length=20")
    out = command("preview", f"model.name={seeing_model('qwen3_vl')}", "dataset.path=data/rows.jsonl")[0]
    assert "<|vision_start|>[image: 200 x 200, 25 tokens]<|vision_end|>cat" in out


def test_a_pair_is_dropped_rather_than_cut_inside_its_image(tmp_path):
    file, _ = write_pictures(tmp_path, [1, 0])
    data = prepared(f"dataset.path={file}", "dataset.max_prompt_length=9", kind=PAIRS)
    assert data.audit.dropped == {"a prompt with an image is longer than max_prompt_length": 1}


def test_rows_are_held_out_by_their_image(tmp_path):
    for number in range(10):
        picture(number).save(f"{number}.png")
    write_rows(
        Path("a.jsonl"), [{"prompt": ask, "completion": "red", "image": f"{n}.png"} for n in range(10) for ask in "ab"]
    )
    data = prepared("dataset.path=a.jsonl", "dataset.eval_fraction=0.2")
    train, held = ({image for row in rows for image in images_of(row)} for rows in (data.train, data.held_out))
    assert (len(train), len(held), len(data.held_out)) == (8, 2, 4)


def test_the_fingerprint_follows_the_images_and_not_their_place(folder):
    write_rows(folder / "rows.jsonl", [SHAPES["a path"]])
    before = prepared("dataset.path=data/rows.jsonl")
    file = folder / "pictures/a.png"
    shutil.copytree("data", "elsewhere/data")
    times = file.stat()
    file.write_bytes(saved(picture(7)))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert file.stat().st_size == times.st_size
    with pytest.raises(BadImage, match="has changed"):
        pixels_of(*images_of(before.train[0]))
    assert prepared("dataset.path=data/rows.jsonl").digest != before.digest
    os.chdir("elsewhere")
    assert prepared("dataset.path=data/rows.jsonl").digest == before.digest


BROKEN = {
    "there is no image": ROW | {"image": "missing.png"},
    "as a JSON list": ROW | {"image": "pictures/a.png, pictures/a.png"},
    "half.png is damaged: image file is truncated": ROW | {"image": "half.png"},
    "has 2 pages": ROW | {"image": "pages.tif"},
    "holds no images, add dataset.images=ignore": ROW | {"image": "python:3.11"},
    "is not an image in": ROW | {"image": "rows.jsonl"},
    "more than 120,000,000 pixels": ROW | {"image": "vast.png"},
    "processor refuses thin.png": ROW | {"image": "thin.png"},
    "marks 2 images, but it has 1": {"prompt": "<image><image>", "completion": "a", "image": "pictures/a.png"},
    "marks 1 image, but it has 0": {"prompt": "<image>\ncat", "completion": "a"},
    "spells <|image_pad|>": {"prompt": "a <|image_pad|>", "completion": "a"},
    "dataset.images=fetch": ROW | {"image": "http://127.0.0.1:9/a.png"},
    "only a question": {
        "messages": [chat_with(TEXT)[0], {"role": "assistant", "content": [{"type": "image", "url": URL}]}]
    },
    "has sound or video": ROW | {"videos": ["a.mp4"]},
    "Sound, video and documents": {"messages": chat_with({"type": "input_audio", "input_audio": {}})},
}


def test_a_bad_image_stops_the_run_with_its_line_or_is_counted(folder, subtests):
    (folder / "half.png").write_bytes(PNG[: len(PNG) // 2])
    Image.new("1", (20_000, 6_001)).save(folder / "vast.png")
    picture(0).save(folder / "pages.tif", save_all=True, append_images=[picture(1)])
    picture(0, (900, 4)).save(folder / "thin.png")
    for expected, row in BROKEN.items():
        with subtests.test(expected):
            write_rows(folder / "rows.jsonl", [SHAPES["a path"], row])
            with pytest.raises(UserError, match=r"rows\.jsonl, line 2") as refused:
                prepared("dataset.path=data/rows.jsonl")
            assert expected in str(refused.value)
    write_rows(folder / "rows.jsonl", [SHAPES["a path"], *BROKEN.values()])
    skipping = ("dataset.path=data/rows.jsonl", "dataset.skip_broken=true")
    assert prepared(*skipping).audit.dropped == {"broken": len(BROKEN)}
    (folder / "missing.png").write_bytes(PNG)
    assert prepared(*skipping).audit.dropped == {"broken": len(BROKEN) - 1}


def test_a_web_address_is_fetched_only_when_asked(folder):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["no_proxy"] = "127.0.0.1"
        write_rows(Path("a.jsonl"), [ROW | {"image_url": f"http://127.0.0.1:{server.server_port}/data/pictures/a.png"}])
        with pytest.raises(UserError, match="on the web"):
            prepared("dataset.path=a.jsonl")
        assert not asked
        for _ in range(2):
            assert_is_the_row(prepared("dataset.path=a.jsonl", "dataset.images=fetch"))
        server.shutdown()
    assert asked == ["/data/pictures/a.png"]


def test_a_model_for_text_is_refused_and_the_advice_works(folder, tiny_model):
    settings = [f"model.name={tiny_model}", f"dataset.path={write_rows(folder / 'a.jsonl', [ROW, SHAPES['a path']])}"]
    told = " ".join(refusal("sft", *settings, "dataset.skip_broken=true").split())
    assert all(words in told for words in ("a.jsonl, line 2", "takes only text", "dataset.images=ignore"))
    run = train_here("sft", *settings, "dataset.images=ignore", "train.save_steps=1")

    config = run.folder / "config.yaml"  # as the first release wrote it, which passed over such a column
    config.write_text(config.read_text().replace("  images: ignore\n", ""))
    (run.folder / "summary.json").unlink()
    shutil.rmtree(run.folder / "model")
    assert train_here("sft", f"resume={run.folder}").summary["status"] == "finished"


def _rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(COLOURS).rotate(90, expand=True), exif=exif)


COLOURS = numpy.array([[[255, 0, 0], [255, 255, 255]]], numpy.uint8)
AS_SEEN = {
    "rotated": (_rotated, COLOURS),
    "CMYK": (lambda: saved(Image.fromarray(COLOURS).convert("CMYK"), "TIFF"), COLOURS),
    "palette": (lambda: saved(Image.fromarray(COLOURS).convert("P"), "GIF"), COLOURS),
    "transparent": (
        lambda: saved(Image.fromarray(numpy.array([[[255, 0, 0, 255], [0, 0, 0, 0]]], numpy.uint8))),
        COLOURS,
    ),
    "a transparent colour": (lambda: saved(Image.new("P", (1, 1)), transparency=0), [[[255] * 3]]),
    "16 bits": (
        lambda: saved(Image.fromarray(numpy.array([[100 * 257, 65535]], numpy.uint16))),
        [[[100] * 3, [255] * 3]],
    ),
}


@pytest.mark.parametrize("name", AS_SEEN)
def test_an_image_is_seen_as_a_viewer_shows_it(name):
    make, expected = AS_SEEN[name]
    assert numpy.array_equal(decoding.decode(make(), name), expected)


@pytest.mark.slow
@pytest.mark.processes
def test_a_run_on_text_needs_no_image_library(small_run):
    script = "import sys, runpy; sys.modules['PIL'] = None; runpy.run_module('recipes.sft', run_name='__main__')"
    python(
        "-c", script, *small_run["sft"], f"model.name={seeing_model('gemma3')}", "train.max_steps=1", "output_dir=run"
    )
    assert json.loads(Path("run/summary.json").read_text())["status"] == "finished"
    assert Path("run/report.html").exists()
