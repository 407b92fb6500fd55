"""How many spoilt rows `suspects` finds, how it scales, and whether acting on it gives a better model.

python benchmarks/suspects.py classes FILE [--rows N] [--right-labels FILE]   gives 5% of the rows another class
python benchmarks/suspects.py replies FILE [--foreign]    moves 5% of the replies to other rows
python benchmarks/suspects.py pairs FILE                  swaps 5% of the pairs
python benchmarks/suspects.py scale FILE                  times 1,000 to 10,000 of the file's rows
python benchmarks/suspects.py train FILE --test FILE --folder DIR    trains with and without the suspects

A file is CSV, JSON or JSONL. --reply names the column of the class or the reply.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

SPOILT_SHARE = 0.05
READ_SHARE = 0.08
SIZES = (1000, 2500, 5000, 10_000)


def read(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as opened:
        if str(file).endswith(".csv"):
            return list(csv.DictReader(opened))
        if str(file).endswith(".jsonl"):
            return [json.loads(line) for line in opened]
        return json.load(opened)


def run(command, *arguments):
    """Runs a command, and returns its CPU seconds and its peak memory in MiB."""
    process = subprocess.Popen([sys.executable, "-m", f"recipes.{command}", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def suspects_of(rows):
    """Returns the list that the command writes for these rows, and what the command cost."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        cost = run("suspects", f"dataset.path={data}", f"to={folder}/list.jsonl")
        return read(f"{folder}/list.jsonl"), cost


def spoil(rows, options, draw):
    """Returns a copy of the rows in which some are spoilt, and the indexes of those."""
    rows = [dict(row) for row in rows]
    count = round(SPOILT_SHARE * len(rows))
    column = options.reply
    if options.what == "pairs":
        spoilt = draw.sample([index for index, row in enumerate(rows) if row["chosen"] != row["rejected"]], count)
        for index in spoilt:
            rows[index] |= {"chosen": rows[index]["rejected"], "rejected": rows[index]["chosen"]}
    elif options.what == "classes":
        spoilt = draw.sample(range(len(rows)), count)
        classes = sorted({row[column] for row in rows})
        for index in spoilt:
            rows[index][column] = draw.choice([name for name in classes if name != rows[index][column]])
    else:
        spoilt = draw.sample(range(len(rows)), count)
        donors = spoilt[1:] + spoilt[:1]
        if options.foreign:  # the prompts that these replies belong to are taken out
            donors = draw.sample(sorted(set(range(len(rows))) - set(spoilt)), count)
        replies = [rows[index][column] for index in donors]
        for index, reply in zip(spoilt, replies, strict=True):
            rows[index][column] = reply
        if options.foreign:
            return {index: row for index, row in enumerate(rows) if index not in donors}, set(spoilt)
    return dict(enumerate(rows)), set(spoilt)


def measure_recall(options):
    rows = read(options.file)
    if options.right_labels:
        right = {text.strip(): label for text, label in (row.values() for row in read(options.right_labels))}
        rows = [row | {options.reply: right[row["text"].strip()]} for row in rows]
    if options.rows:
        rows = random.Random(0).sample(rows, options.rows)
    print(f"{len(rows):,} rows; with none spoilt, {len(suspects_of(rows)[0]) / len(rows):.1%} are listed")

    for seed in options.seeds:
        by_index, spoilt = spoil(rows, options, random.Random(seed))
        listed, _ = suspects_of([row | {"id": index} for index, row in by_index.items()])
        first = listed[: round(READ_SHARE * len(by_index))]
        found = [line for line in first if line["id"] in spoilt]
        suggested = [line for line in found if line["suggestion"]]
        report = f"seed {seed}: the first 8% hold {len(found) / len(spoilt):.0%} of {len(spoilt)} spoilt rows"
        report += f"; {len(listed) / len(by_index):.1%} are listed"
        if options.what != "pairs":
            right_suggestions = sum(line["suggestion"] == rows[line["id"]][options.reply].strip() for line in suggested)
            report += f"; {right_suggestions} of their {len(suggested)} suggestions are right"
        print(report, flush=True)


def measure_scale(options):
    """Times a file of `text` and classes as it is, and with each text's neighbours in the file as its replies."""
    rows = read(options.file)
    texts = [row["text"] for row in rows]
    shapes = {
        "classes": rows,
        "free replies": [{"prompt": text, "completion": texts[n - 1]} for n, text in enumerate(texts)],
        "pairs": [{"prompt": text, "chosen": texts[n - 1], "rejected": texts[-n]} for n, text in enumerate(texts)],
    }
    for name, shaped in shapes.items():
        for size in SIZES:
            listed, (seconds, memory) = suspects_of(random.Random(0).sample(shaped, size))
            print(f"{name}, {size:,} rows: {seconds:.1f} CPU s, {memory:.0f} MiB, {len(listed)} listed", flush=True)


def measure_training(options):
    """Trains default runs, and counts the test rows that only a corrected run gets right, and only the plain one."""
    folder = Path(options.folder)
    for seed in options.seeds:
        plain = None
        for decision in ("none", "drop", "accept"):
            name = folder / f"{decision}-{seed}"
            settings = [f"dataset.path={options.file}", f"train.seed={seed}", f"output_dir={name}"]
            if decision != "none":
                listed = folder / f"{decision}.csv"
                if not listed.exists():
                    run("suspects", f"dataset.path={options.file}", f"to={listed}", f"decision={decision}")
                settings.append(f"dataset.corrections={listed}")
            if not Path(f"{name}.csv").exists():
                run("sft", *settings)
                run("predict", f"run={name}", f"dataset.path={options.test}", f"to={name}.csv")

            predictions = read(f"{name}.csv")
            right = {index for index, row in enumerate(predictions) if row["prediction"] == row[options.reply]}
            if plain is None:
                plain = right
            change = f"{len(right - plain)} gained, {len(plain - right)} lost"
            print(f"seed {seed}, decision={decision}: {len(right) / len(predictions):.1%} ({change})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("classes", "replies", "pairs", "scale", "train"))
    parser.add_argument("file")
    parser.add_argument("--reply", default="label")
    parser.add_argument("--rows", type=int, help="take a sample of this size")
    parser.add_argument("--right-labels", help="a CSV file of each text and its right class")
    parser.add_argument("--foreign", action="store_true", help="take the replies from rows that are then left out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--test")
    parser.add_argument("--folder")
    options = parser.parse_args()
    measure = {"scale": measure_scale, "train": measure_training}.get(options.what, measure_recall)
    measure(options)


if __name__ == "__main__":
    main()
