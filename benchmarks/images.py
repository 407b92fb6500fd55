"""Does a real model learn from images, and does memory stay flat as they are prepared?

    python benchmarks/images.py learning    SmolVLM-256M-Instruct learns to name drawn shapes
    python benchmarks/images.py memory      200 and 2,000 images, as files, in Parquet and as data URLs

KEEP_RUNS_IN names a folder to keep the files in. Exits with 1 if a target is missed.
"""

import base64
import io
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

import numpy
from commands import check_targets, tunewright
from PIL import Image, ImageDraw
from preparation import measure

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Label this part."
COLOURS = ("red", "green", "blue", "orange")
SHAPES = {48: "circle", 3: "triangle", 4: "square"}  # by the number of corners
TRAINED, HELD_OUT, FEW = 160, 40, 200


def draw(folder):
    """Every row asks the same, so only the image can tell the answer."""
    chance, rows = random.Random(0), []
    folder.mkdir(exist_ok=True)
    for number in range(TRAINED + HELD_OUT):
        colour, corners = chance.choice(COLOURS), chance.choice(list(SHAPES))
        image = Image.new("RGB", (256, 256), tuple(chance.randint(215, 255) for _ in range(3)))
        circle = (chance.randint(90, 166), chance.randint(90, 166), chance.randint(45, 85))
        ImageDraw.Draw(image).regular_polygon(circle, corners, chance.randint(-15, 15), fill=colour)
        image.save(folder / f"{number}.png")
        rows.append(f"{number}.png,{QUESTION},{SHAPES[corners]} / {colour}\n")
    (folder / "metadata.csv").write_text("file_name,question,answer\n" + "".join(rows))


def plain_replies(folder, files):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    for file in files:
        chat = [{"role": "user", "content": [{"type": "image", "path": file}, {"type": "text", "text": QUESTION}]}]
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        yield processor.decode(model.generate(**inputs, max_new_tokens=12)[0, inputs.input_ids.shape[1] : -1])


def learning():
    draw(Path("parts"))
    began, data = (
        time.perf_counter(),
        ["dataset.path=parts", f"dataset.eval_rows={HELD_OUT}", "dataset.max_pixels=262144"],
    )
    steps = ["train.batch_size=4", "train.learning_rate=3e-4", "train.num_train_epochs=1", "curve_points=0"]
    print(tunewright("sft", f"model.name={MODEL}", *data, *steps, "output_dir=run"))
    trained = time.perf_counter()
    scored = json.loads(tunewright("evaluate", "run=run", "max_new_tokens=12", "json=true"))
    minutes = [(end - began) / 60 for end in (trained, time.perf_counter())]
    base, tuned = (scored["metrics"]["exact_match"][side]["value"] for side in ("base", "tuned"))
    samples = scored["samples"]
    blind = Counter(sample["reference"] for sample in samples).most_common(1)[0][1] / len(samples)
    yield f"exact match from {base:.0%} to {tuned:.0%}; a constant gets {blind:.0%}", tuned - max(base, blind) >= 0.3
    yield f"training took {minutes[0]:.1f} minutes, and with evaluate {minutes[1]:.1f}", minutes[1] <= 20
    print(tunewright("export", "run=run", "to=merged"))
    replies = plain_replies("merged", [f"parts/{sample['images'][0]['name']}" for sample in samples])
    same = sum(reply == sample["tuned"] for reply, sample in zip(replies, samples, strict=True))
    yield f"the export gives {same} of {len(samples)} replies alike in plain transformers", same == len(samples)


def write_images(path, count):
    """JPEG files of noise, 640 x 480 and about 180 kB."""
    import pyarrow.parquet

    chance, rows = numpy.random.default_rng(0), []
    for number in range(count):
        Image.fromarray(chance.integers(0, 256, (480, 640, 3), numpy.uint8)).save(file := io.BytesIO(), "JPEG")
        image = {"bytes": file.getvalue()}
        if "files" in path.name:
            Path(image := f"{number}.jpg").write_bytes(file.getvalue())
        elif path.suffix == ".jsonl":
            image = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        rows.append({"image": image, "question": QUESTION, "answer": str(number)})
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=100)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def memory():
    """The peak lasts only while the processor sizes up an image, so memory is read often."""
    for name in ("files.jsonl", "bytes.parquet", "urls.jsonl"):
        few, many = (
            measure(
                Path(f"cache-{count}-{name}"), "ours", write_images(Path(f"{count}-{name}"), count), MODEL, every=0.005
            )
            for count in (FEW, 10 * FEW)
        )
        cached = sum(file.stat().st_size for file in Path(f"cache-{10 * FEW}-{name}").rglob("*")) / 2**20
        figures = f"{few[1]:.0f} MiB, then {many[1]:.0f} MiB in {many[0]:.0f} s, leaving {cached:.0f} MiB in the cache"
        yield f"{name}: {figures}", many[1] <= 1.1 * few[1]


if __name__ == "__main__":
    sys.exit(check_targets({"learning": learning, "memory": memory}[sys.argv[1]]()))
