"""The typed record and summary of a run."""

import copy
import pickle
from pathlib import Path

import pytest
import yaml

from recipes import UserError
from recipes.run_folder.folder import read_outline, read_record, reading_record
from recipes.run_folder.migrate import migrated_record, migrated_summary
from recipes.run_folder.schema import risky_settings

pytestmark = pytest.mark.quick
STORED = {
    "run": {
        "format_version": 1,
        "recipe": "distill",
        "fingerprint": "ffff",
        "result": {"model": "bbbb+aaaa", "teacher": ["tttt", "none", "auto"]},
        "steps": 4,
        "started_in": "/project",
        "data_fingerprint": "dddd",
        "base_model": "base",
        "base_revision": None,
        "base_digest": "bbbb",
    },
    "model": {"name": "earlier", "chat_template": None},
    "dataset": {"path": None, "mix": ["a.csv", {"path": "b.csv", "weight": 3}]},
    "teacher": {"name": "large"},
    "rewards": ["final_number", "mine.py:score"],
}


def record_with(**run_fields):
    stored = copy.deepcopy(STORED)
    stored["run"].update(run_fields)
    return migrated_record(stored)


def write_config(stored):
    Path("run").mkdir()
    Path("run/config.yaml").write_text(yaml.safe_dump(stored))
    return Path("run")


def test_a_record_names_the_digests_of_its_adapter_and_its_teacher():
    assert record_with().starting_adapter_digest == "aaaa"
    assert record_with().teacher_digest == "tttt"
    assert record_with(result={"model": "bbbb"}).starting_adapter_digest is None


def test_every_path_is_located_and_the_original_record_is_unchanged():
    record = record_with()
    moved = record.with_paths(lambda path: f"new/{path}").flat_settings()

    assert moved["model.name"] == "new/earlier"
    assert moved["model.chat_template"] is None
    assert moved["teacher.name"] == "new/large"
    assert moved["dataset.mix"] == ["new/a.csv", {"path": "new/b.csv", "weight": 3}]
    assert moved["rewards"] == ["final_number", "new/mine.py:score"]
    assert record.stored == record_with().stored


def test_each_model_is_located_by_its_own_digest():
    moved = record_with().with_model_names(lambda name, digest: f"{name}@{digest}")
    assert moved.flat_settings()["model.name"] == "earlier@bbbb+aaaa"
    assert moved.teacher.name == "large@tttt"
    assert moved.run.base_model == "base@bbbb"


def test_settings_that_run_code_or_send_data_are_listed():
    settings = STORED | {"train": {"report_to": "none", "push_to_hub": True}}
    assert risky_settings(settings) == ["train.push_to_hub=True", "the reward mine.py:score"]


def test_unusual_values_do_not_make_a_record_unreadable():
    assert record_with(from_a_later_release=1).run.recipe == "distill"
    assert record_with(fingerprint=1234e5).run.fingerprint  # as a run file's YAML reads the digest 1234e5
    assert record_with(started_in="/not-utf8-\udcff").run.started_in == "/not-utf8-\udcff"


def test_a_missing_field_is_named_but_leaves_the_outline_readable():
    stored = copy.deepcopy(STORED)
    del stored["run"]["base_digest"]
    folder = write_config(stored)

    with pytest.raises(UserError, match=r"config\.yaml is damaged \(base_digest: "), reading_record(folder):
        read_record(folder)
    outline, settings = read_outline(folder)
    assert outline.recipe == "distill"
    assert settings["model.name"] == "earlier"


def test_a_score_that_is_not_a_number_leaves_the_summary_readable():
    summary = migrated_summary({"status": "finished", "eval_after": {"loss": 1.5, "mood": "good"}})
    assert summary.score_after("loss") == 1.5
    assert summary.score_after("mood") is None
    assert summary.score_before("loss") is None


def test_a_summary_can_be_sent_to_other_ranks():
    summary = migrated_summary({"status": "finished", "steps": 3})
    assert pickle.loads(pickle.dumps(summary)) == summary


@pytest.mark.parametrize("damage", [{"data": {"format": "text"}}, {"ranks": [{"rank": 0}]}, {"drift": "none"}])
def test_a_field_that_cannot_be_read_leaves_a_run_finished_and_failed(damage):
    summary = migrated_summary({"status": "finished", "steps": 3, "verdict": {"failed": True}} | damage)
    assert (summary.status, summary.steps, bool(summary.failure)) == ("finished", 3, True)


def test_a_setting_that_a_record_lacks_has_its_default():
    record = record_with()
    assert (record.model.name, record.model.add_tokens, record.dataset.documents) == ("earlier", [], "auto")
