"""The suite's own rules: which tests are slow, and which skips CI lets pass."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import with_tests

pytestmark = pytest.mark.processes


def outcome(source, *arguments, in_ci=False):
    """The last line that pytest prints for a file of tests."""
    Path("test_inner.py").write_text(f"import pytest\n{source}")
    environment = with_tests(
        {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "CI": "true" if in_ci else ""}
    )
    plugins = ["-p", "tests.support.skips", "-p", "tests.support.tiers"]
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider", *plugins, *arguments]
    done = subprocess.run([*command, "test_inner.py"], env=environment, capture_output=True, text=True, check=False)
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("source", "expected_in_ci"),
    [
        ("def test(): pytest.skip('no GPU')", "1 skipped"),
        ("def test(): pytest.skip('no Chromium')", "1 failed"),
        ("@pytest.mark.skipif(True, reason='no Chromium')\ndef test(): pass", "1 error"),
        ("pytest.importorskip('a_missing_library')", "1 error"),
    ],
)
def test_in_ci_a_skip_fails_unless_it_is_expected(source, expected_in_ci):
    assert outcome(source).startswith("1 skipped")
    assert outcome(source, in_ci=True).startswith(expected_in_ci)


def test_only_the_first_cases_of_a_matrix_are_fast():
    source = "@pytest.mark.slow_after(2)\n@pytest.mark.parametrize('n', range(5))\ndef test(n): assert n < 2"
    assert outcome(source, "-m", "not slow").startswith("2 passed, 3 deselected")
    assert outcome(source, "-m", "slow").startswith("3 failed, 2 deselected")
