"""`recipes.train`, as a script or a notebook uses it."""

import atexit
import os
from pathlib import Path

import pandas
import pytest

import recipes
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, reference
from tests.support.tiny import EXAMPLES


@pytest.mark.slow
@pytest.mark.processes
def test_a_data_frame_and_a_local_plugin_train_on_two_ranks(small_run):
    class NoteRank(recipes.Plugin):  # not importable, like a class in a notebook cell
        def attach(self, trainer, run):
            atexit.register((run.folder / f"seen-{trainer.args.process_index}").touch)  # as trackers flush

    overrides = [override for override in small_run["sft"] if not override.startswith("dataset.path")]
    environment = dict(os.environ)
    summary = recipes.train(
        "sft", [*overrides, *PLAIN_SGD, "devices=2"], dataset=pandas.DataFrame(EXAMPLES[:11]), plugins=[NoteRank()]
    )

    result = Result(Path(summary["output_dir"]))
    assert summary == result.summary
    assert sorted(file.name for file in result.folder.glob("seen-*")) == ["seen-0", "seen-1"]
    assert not {"RANK", "WORLD_SIZE", "ACCELERATE_MIXED_PRECISION"} & (set(os.environ) - set(environment))
    assert_same_training(result, reference("sft", *small_run["sft"], *PLAIN_SGD))


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        (["sfft"], {}, "Did you mean sft"),
        (["sft", "devices=2"], {}, "overrides is a list"),
        (["sft", ["devices=none"]], {}, "devices=none: expected auto"),
        (["sft"], {"plugins": [recipes.Plugin]}, "takes instances"),
        (["sft", ["dataset=dolly"]], {"dataset": EXAMPLES}, "both dataset= and dataset.path"),
    ],
)
def test_mistakes_raise_instead_of_exiting(arguments, options, expected):
    with pytest.raises(recipes.UserError, match=expected):
        recipes.train(*arguments, **options)
