"""A pytest plugin that fails a skipped test in CI, so that a missing program or library cannot go unnoticed."""

import os

import pytest

# Hardware that CI lacks. A program or a library can be installed.
EXPECTED_REASONS = ("no GPU", "needs two GPUs", "no bf16")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A whole file is skipped while it is collected, as by `pytest.importorskip`."""
    return _failed_if_unexpected((yield))


def _failed_if_unexpected(report):
    if not os.environ.get("CI") or not report.skipped or hasattr(report, "wasxfail"):
        return report
    file, line, message = report.longrepr
    reason = message.removeprefix("Skipped: ")
    if reason not in EXPECTED_REASONS:
        report.outcome = "failed"
        report.longrepr = (
            f"{file}:{line} was skipped in CI: {reason}\n"
            "Install what it needs in .ci/run, or add the reason to tests/support/skips.py."
        )
    return report
