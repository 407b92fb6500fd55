"""Does `tune` find what a full grid finds, in a third of its time, from a rate that is 30 times too low?

    python benchmarks/tune.py DATA_FOLDER WORK_FOLDER
    python benchmarks/tune.py DATA_FOLDER WORK_FOLDER --recipes dpo --checks kill

Both choose on the same validation rows, train their winner again on all rows, and score it on test rows that chose
nothing. The second check kills a search of default settings, starts it again, and counts the trials that it repeats.
Each result is kept in WORK_FOLDER, and is not measured again. docs/benchmarks.md says where the data comes from.
Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from commands import check_targets, tunewright

ROWS, CHOOSING_ROWS, TEST_ROWS = 104, 40, 300
TRIALS_BEFORE_THE_KILL = 4
EPOCHS = (0.33, 1, 3)
LEAST_SHARE_OF_GAIN, MOST_SHARE_OF_TIME = 0.95, 1 / 3


@dataclass(frozen=True)
class Task:
    file: str
    columns: tuple[str, ...]
    rates: tuple[float, ...]  # the first is a thirtieth of the default, and the search starts from it
    third_key: str
    third_values: tuple[float, ...]
    figure: str
    chance: float | None = None  # where the model that training begins with has no opinion


TASKS = {
    "sft": Task(
        "instructions.json",
        ("instruction", "input", "output"),
        (3.3e-5, 9.9e-5, 3e-4, 8.9e-4, 2.7e-3),
        "adapter.r",
        (16, 4, 64),
        "loss",
    ),
    "dpo": Task(
        "preferences.json",
        ("instruction", "input", "chosen", "rejected"),
        (8.3e-6, 2.5e-5, 7.5e-5, 2.2e-4, 6.7e-4),
        "train.beta",
        (0.1, 0.033, 0.3),
        "reward_accuracy",
        chance=0.5,
    ),
}


def write_rows(data, recipe):
    """Write the rows to train on and the test rows, which share no prompt."""
    task = TASKS[recipe]
    by_prompt = {(row["instruction"], row["input"]): row for row in json.loads((data / task.file).read_text())}
    rows = [{column: row[column] for column in task.columns} for row in by_prompt.values()]
    rows = [row for row in rows if "chosen" not in row or row["chosen"] != row["rejected"]]
    random.Random(0).shuffle(rows)
    Path(f"{recipe}-rows.json").write_text(json.dumps(rows[:ROWS]))
    Path(f"{recipe}-test.json").write_text(json.dumps(rows[ROWS : ROWS + TEST_ROWS]))


def common_settings(recipe):
    return [f"dataset.path={recipe}-rows.json"]


def listed(values):
    return ",".join(str(value) for value in values)


def grid(recipe):
    """Sweep every combination, and train the best again. Return its settings and the summary of that last run."""
    task = TASKS[recipe]
    settings = [*common_settings(recipe), "final_weights=last", "curve_points=0"]
    swept = [
        f"{task.third_key}={listed(task.third_values)}",
        f"train.learning_rate={listed(task.rates)}",
        f"train.num_train_epochs={listed(EPOCHS)}",
    ]
    held_out = f"dataset.eval_rows={CHOOSING_ROWS}"
    tunewright(recipe, "-m", *settings, held_out, *swept, f"output_dir={recipe}-grid", may_fail=True)
    jobs = json.loads(tunewright("report", f"run={recipe}-grid", "json=true"))["jobs"]

    best = [f"{key}={value}" for key, value in jobs[0]["settings"].items()]
    tunewright(recipe, *settings, f"dataset.eval_path={recipe}-test.json", *best, f"output_dir={recipe}-grid-best")
    return {"runs": len(jobs), "settings": best, "summary": read_summary(f"{recipe}-grid-best")}


def search(recipe):
    """Search from the grid's lowest rate. Return the winner's settings and the summary of its run."""
    start = [f"train.learning_rate={TASKS[recipe].rates[0]}", f"train.num_train_epochs={EPOCHS[1]}"]
    rows = [f"dataset.eval_path={recipe}-test.json", f"validation_rows={CHOOSING_ROWS}"]
    options = [f"recipe={recipe}", "default_trial=false", f"output_dir={recipe}-search", "json=true"]
    result = json.loads(tunewright("tune", *common_settings(recipe), *start, *rows, *options))
    winner = [f"{key}={value}" for key, value in result["search"]["winner"].items()]
    return {"runs": len(result["jobs"]), "settings": winner, "summary": read_summary(result["output_dir"])}


def killed(recipe):
    """Kill a search once some trials have finished, and start it again. Count the trials whose logs were rewritten."""
    arguments = [f"recipe={recipe}", f"dataset.path={recipe}-rows.json", f"output_dir={recipe}-killed"]
    trials = Path(f"{recipe}-killed", "trials")
    with subprocess.Popen([sys.executable, "-m", "recipes.tune", *arguments]) as process:
        while len(list(trials.glob("*/metrics.jsonl"))) <= TRIALS_BEFORE_THE_KILL and process.poll() is None:
            time.sleep(0.2)
        process.kill()

    logs = [summary.with_name("metrics.jsonl") for summary in trials.glob("*/summary.json")]
    written = {log: log.stat().st_mtime_ns for log in logs}
    result = json.loads(tunewright("tune", *arguments, "json=true"))
    repeated = sum(log.stat().st_mtime_ns != when for log, when in written.items())
    return {"finished": len(logs), "repeated": repeated, "text": result["search"]["text"]}


def read_summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measured(part, recipe):
    """Return a part's stored result with its times, and measure it first if it is not stored."""
    file = Path(f"{recipe}-{part.__name__}.json")
    if not file.exists():
        if Path(file.stem).exists():
            sys.exit(f"{file.stem} is from a measurement that was cut short, so its time is unknown. Delete it.")
        began, cpu_before = time.monotonic(), cpu_seconds()
        result = part(recipe)
        result.update(seconds=time.monotonic() - began, cpu_seconds=cpu_seconds() - cpu_before)
        file.write_text(json.dumps(result))
    return json.loads(file.read_text())


def gain(task, summary):
    """Return how much better a run's model is on the test rows than the model that it began with."""
    after = summary["eval_after"][task.figure]
    if task.chance is None:
        return summary["eval_before"][task.figure] - after
    return after - task.chance


def against_the_grid(recipe):
    """Yield a line for each of the two targets, with whether it is met."""
    task = TASKS[recipe]
    results = {"grid": measured(grid, recipe), "search": measured(search, recipe)}
    for name, result in results.items():
        score = result["summary"]["eval_after"][task.figure]
        times = f"{result['cpu_seconds']:,.0f} CPU s, {result['seconds']:,.0f} s"
        print(f"{recipe} {name}: {result['runs']} runs, {times}; {' '.join(result['settings'])}: {score:.4f}")

    share_of_gain = gain(task, results["search"]["summary"]) / gain(task, results["grid"]["summary"])
    yield f"{recipe}: {share_of_gain:.1%} of the grid's gain in {task.figure}", share_of_gain >= LEAST_SHARE_OF_GAIN
    share_of_time = results["search"]["cpu_seconds"] / results["grid"]["cpu_seconds"]
    yield f"{recipe}: {share_of_time:.1%} of the grid's CPU time", share_of_time <= MOST_SHARE_OF_TIME


def after_a_kill(recipe):
    """Yield a line on the trials that a killed search has repeated, with whether there are none."""
    result = measured(killed, recipe)
    line = f"{recipe}: {result['repeated']} of the {result['finished']} trials from before SIGKILL were repeated"
    yield f"{line}. {result['text']}", result["repeated"] == 0


CHECKS = {"grid": against_the_grid, "kill": after_a_kill}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    options = parser.parse_args()
    data = options.data.resolve()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)

    def results():
        os.chdir(work)
        for recipe in options.recipes:
            write_rows(data, recipe)
            for check in options.checks:
                yield from CHECKS[check](recipe)

    return check_targets(results())


if __name__ == "__main__":
    sys.exit(main())
