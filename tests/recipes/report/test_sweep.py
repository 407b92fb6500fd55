"""How a sweep ends. Hydra runs the sweeps here, but the jobs only write a folder."""

import json
import math
import signal
from pathlib import Path

import pytest
from hydra.experimental.callback import Callback

from recipes import RunError
from recipes.cli.recipe_command import run_command
from recipes.config.recipes import find_recipe
from recipes.core.errors import Interrupted
from recipes.distributed.signals import STOP_SIGNALS
from recipes.report.__main__ import main
from recipes.report.ranking import rank_folder
from recipes.report.sweep import close_sweep
from recipes.run_folder.folder import read_summary
from tests.support.folders import write_run
from tests.support.runs import train_here


class KeepsReturned(Callback):
    """Appends each job's return value, which a Hydra sweeper would optimize, to the file `returned`."""

    def on_job_end(self, config, job_return, **_):
        with Path("returned").open("a") as file:
            print(job_return.return_value, file=file)


@pytest.fixture
def sweep(capsys):
    """Return a function that sweeps over seeds, and returns the exit code and the closing lines of output.

    Its argument `outcomes` has, for each seed, the job's scores or the error that the job raises.
    """
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def run(recipe, outcomes, *overrides, rows=lambda seed: "same"):
        def execute(config, *, job):
            seed = config.train.seed
            folder = job.folder("fingerprint")
            if isinstance(outcomes[seed], Exception):
                raise outcomes[seed]
            settings = {"train": {"seed": seed, "batch_size": 16}}
            write_run(folder, recipe, scores=outcomes[seed], swept=job.settings, settings=settings, rows=rows(seed))
            return read_summary(folder)

        swept = f"train.seed={','.join(map(str, outcomes))}"
        code = run_command(find_recipe(recipe), execute, close_sweep, ["-m", swept, "output_dir=sweep", *overrides])
        closing = capsys.readouterr().out.partition("jobs finished")[2]
        return code, [" ".join(line.split()) for line in closing.splitlines()[1:]]

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_jobs_are_ranked_by_held_out_loss_with_the_failures_last(sweep, capsys):
    code, lines = sweep("sft", {1: {"loss": 2.0}, 2: RunError("no luck"), 3: {"loss": 1.5}}, "train.batch_size=16")

    (typical,) = Path("sweep").resolve().glob("seed-1-*")
    assert code == 1
    assert lines == [
        "# train.seed held-out loss",
        "1 3 1.5000",
        "2 1 2.0000",
        "2 failed",
        "The jobs differ only in their seed, so their order is noise. "
        "Their mean is 1.7500 (95% interval -1.4266 to 4.9266).",
        f"A typical run is in {typical}",
        "The sweep's report is sweep/report.html",
    ]
    Path("sweep").rename("moved")
    assert main(["run=moved", "json=true"]) == 0
    jobs = json.loads(capsys.readouterr().out)["jobs"]
    assert [(job["place"], job["settings"], job["score"], job["error"]) for job in jobs] == [
        (1, {"train.seed": "3"}, 1.5, None),
        (2, {"train.seed": "1"}, 2.0, None),
        (None, {"train.seed": "2"}, None, "no luck"),
    ]


@pytest.mark.parametrize(
    ("recipe", "table", "returned"),
    [
        ("sft", ["1 1 0.2500", "2 2 0.5000", "3 3 0.7500"], [0.25, 0.5, 0.75]),
        ("dpo", ["1 2 90.0%", "1 3 90.0%", "3 1 60.0%"], [0.6, 0.9, 0.9]),
    ],
)
def test_the_recipes_own_metric_ranks_the_jobs_and_goes_to_hydra(sweep, recipe, table, returned):
    outcomes = {
        1: {"loss": 0.25, "reward_accuracy": 0.6},
        2: {"loss": 0.5, "reward_accuracy": 0.9},
        3: {"loss": 0.75, "reward_accuracy": 0.9},
        4: {},
        5: RunError("no luck"),
    }
    watching = f"+hydra.callbacks.keeps._target_={__name__}.KeepsReturned"

    _, lines = sweep(recipe, outcomes, watching)

    assert lines[1:6] == [*table, "4 none", "5 failed"]
    assert lines[6].startswith("warning: 1 of the finished jobs has no ")
    values = [float(line) for line in Path("returned").read_text().split()]
    assert values == pytest.approx([*returned, math.nan, math.nan], nan_ok=True)


def test_scores_on_different_rows_get_a_warning(sweep):
    _, lines = sweep("sft", {1: {"loss": 2.0}, 2: {"loss": 1.0}}, rows=str)
    assert lines[3].startswith("warning: the jobs were scored on different held-out rows")
    assert "scored on different held-out rows" in Path("sweep/report.html").read_text()


def test_real_runs_are_told_apart_by_their_held_out_rows_alone(small_run):
    def warnings_after_run(name, *overrides):
        train_here("sft", *small_run["sft"], "train.max_steps=1", *overrides, f"output_dir=sweep/{name}")
        return rank_folder(Path("sweep")).warnings

    assert warnings_after_run("plain") == warnings_after_run("packed", "train.packing=true") == []
    assert "were scored on different held-out rows" in warnings_after_run("all", "dataset.train_on=all")[0]


def test_an_interrupted_sweep_shows_the_jobs_so_far(sweep):
    code, lines = sweep("sft", {1: {"loss": 2.0}, 2: Interrupted(), 3: {"loss": 1.0}})
    assert (code, lines[1:3]) == (130, ["1 1 2.0000", "2 interrupted"])
    assert Path("sweep/report.html").is_file()


def test_a_group_stands_for_its_keys_and_other_differences_are_shown_too():
    for name, rank, rate in (("lora", 16, 2e-4), ("none", None, 1e-5)):
        settings = {"adapter": {"name": name, "r": rank}, "train": {"learning_rate": rate, "seed": 1}}
        write_run(f"sweep/{name}", swept={"adapter": name, "train.seed": "1"}, settings=settings)
    assert rank_folder(Path("sweep")).keys == ["adapter", "train.learning_rate"]


def test_a_failed_job_that_has_a_folder_is_listed_once():
    folder = write_run("sweep/one", swept={"train.seed": "1"})
    (folder / "summary.json").write_text(json.dumps({"format_version": 1, "status": "failed", "error": "no luck"}))
    Path("sweep/failures.json").write_text('{"failures": [{"settings": {"train.seed": "1"}, "error": "no luck"}]}')
    assert [(job.status, job.run.folder) for job in rank_folder(Path("sweep")).jobs] == [("failed", folder)]
