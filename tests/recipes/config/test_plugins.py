from pathlib import Path

import pytest

from recipes import Plugin, UserError
from recipes.config.compose import compose
from recipes.config.plugins import load_plugins
from tests.support.runs import train_here

pytestmark = pytest.mark.quick
EXAMPLES = Path(__file__).parents[3] / "examples"


class Gives(Plugin):
    def __init__(self, trainer=None, model=None):
        self.trainer, self.model = trainer or {}, model or {}

    def trainer_arguments(self, run):
        return self.trainer

    def model_arguments(self, run):
        return self.model


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("{_target_:nowhere.Mine}", "importing nowhere failed"),
        ("{_target_:skip_and_stop.SkipAndStp}", "Did you mean SkipAndStop?"),
        ("{_target_:skip_and_stop.SkipAndStop,phrse:a}", "Did you mean phrase?"),
        ("{_target_:pathlib.Path}", "must be a subclass of recipes.Plugin"),
        ("{phrase:a}", "needs a class"),
    ],
)
def test_a_plugin_that_cannot_be_made_stops_the_run(entry, expected, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    with pytest.raises(UserError) as caught:
        load_plugins(compose("sft", [f"+plugins.mine={entry}"]))
    assert expected in str(caught.value)


def test_a_misspelt_hook_stops_the_run():
    class Misspelt(Plugin):
        def adapt_modle(self, model, run):
            return model

    with pytest.raises(UserError, match="Did you mean adapt_model"):
        load_plugins(compose("sft"), [Misspelt()])


@pytest.mark.parametrize(
    ("plugin", "override", "expected"),
    [
        (
            Gives(trainer={"bf16": True}),
            "",
            "the plugin precision sets bf16=False, but the plugin Gives sets bf16=True",
        ),
        (Gives(model={"device_map": "auto"}), "", "the plugin device sets device_map"),
        (Gives(trainer={"weight_decay": 0.1}), "train.weight_decay=0.2", "the command sets weight_decay=0.2"),
        (Gives(trainer={"weight_decy": 0.1}), "", "Did you mean weight_decay"),
    ],
)
def test_two_values_for_one_argument_stop_the_run(plugin, override, expected, small_run):
    with pytest.raises(UserError, match=expected):
        train_here("sft", *small_run["sft"], *override.split(), plugins=[plugin])
    assert not Path("runs").exists()


def test_a_plugins_argument_replaces_a_default(small_run):
    assert train_here("sft", *small_run["sft"], plugins=[Gives(trainer={"max_steps": 2})]).summary["steps"] == 2


def test_a_plugins_secret_option_is_not_written(small_run):
    Path("tracker.py").write_text(
        "from recipes import Plugin\nclass Tracker(Plugin):\n    def __init__(self, api_key): self.api_key = api_key\n"
    )
    plugin = "+plugins.tracker={_target_:tracker.Tracker,api_key:swordfish}"
    folder = train_here("sft", *small_run["sft"], plugin).folder
    assert "api_key" in (folder / "config.yaml").read_text()
    assert not any(b"swordfish" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
