"""A run of an earlier release is read in today's form, and its files stay as they are."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from recipes.config.presets import ROOT, default_plugins
from recipes.config.recipes import find_recipe
from recipes.data.rules_of_run import template_of
from recipes.run_folder.folder import finished_summary, read_record, read_summary
from recipes.run_folder.migrate import has_earlier_defaults, is_same_setting, migrated_record, migrated_summary
from tests.support.runs import compose_run

pytestmark = pytest.mark.quick
FIXTURES = ROOT / "tests" / "fixtures"


def unpack(name):
    with tarfile.open(FIXTURES / name) as archive:
        archive.extractall(filter="data")


@pytest.fixture
def first_release():
    """The folder of a finished run that the first release wrote."""
    unpack("format_1.tar.gz")
    return Path("finished")


@pytest.mark.parametrize("archive", sorted(path.name for path in FIXTURES.glob("*.tar.*")))
def test_every_stored_run_is_read_as_todays_types(archive):
    unpack(archive)
    files = list(Path().rglob("config.yaml"))
    assert files
    for file in files:
        record = read_record(file.parent)
        assert has_earlier_defaults(record)
        assert record.model.train_end_token is False
        assert record.dataset.long_replies == "cut"
        assert record.own_plugins == {}
        assert read_summary(file.parent).data.rows_read > 0


def test_what_the_first_release_did_not_record_has_a_value(first_release):
    record = read_record(first_release)
    assert record.run.added_token_ids == []
    assert record.run.template_digest is None
    assert record.dataset.images == "ignore"

    summary = finished_summary(first_release)
    assert summary.verdict is None
    assert summary.quantized_experts is False
    assert summary.step_of_model == 60


def test_a_summary_keeps_the_files_own_content_for_the_user(first_release):
    in_file = json.loads((first_release / "summary.json").read_text())
    assert finished_summary(first_release).stored == in_file | {"output_dir": str(first_release.resolve())}


@pytest.mark.parametrize("arguments", [["resume=finished"], ["finished/config.yaml"]])
def test_plugins_that_have_moved_are_found_and_need_no_consent(first_release, arguments):
    file = first_release / "config.yaml"
    before = file.read_text()
    assert "plugins.fsdp.FsdpPlugin" in before

    assert compose_run(find_recipe("sft"), arguments).plugins == default_plugins()
    assert file.read_text() == before


def test_a_prompt_that_was_recorded_only_as_a_setting_still_gives_the_template(first_release):
    stored = yaml.safe_load((first_release / "config.yaml").read_text())
    stored["dataset"]["prompt"] = "Classify: {text}"
    assert template_of(migrated_record(stored)).pieces == ("Classify: ", "")


def test_a_verdict_from_before_runs_could_fail_is_no_failure():
    verdict = {"kind": "overfitted", "text": "Overfitted.", "next": "tunewright chat"}
    assert migrated_summary({"status": "finished", "verdict": verdict}).failure is None


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [(1, 1, True), (None, "auto", True), (0, None, True), (None, 0.2, False), (0, "auto", False), (1, 2, False)],
)
def test_a_setting_that_was_not_recorded_is_the_same_as_its_default(one, other, is_same):
    assert is_same_setting(one, other) == is_same


@pytest.mark.processes
def test_opening_a_run_does_not_import_torch(first_release):
    program = (
        "import sys; from recipes.run_folder.opening import open_run; "
        "open_run({'run': 'finished', 'base': '', 'allow_code': 'false'}); print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "False\n"
