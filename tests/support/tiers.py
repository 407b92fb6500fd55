"""A pytest plugin that gives the mark `slow` to the later cases of a test that is marked `slow_after(N)`."""

from collections import Counter

import pytest


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses, and before fixtures change the order
def pytest_collection_modifyitems(items):
    cases_seen = Counter()
    for item in items:
        mark = item.get_closest_marker("slow_after")
        if mark is None:
            continue
        (fast_cases,) = mark.args
        test = item.nodeid.partition("[")[0]
        cases_seen[test] += 1
        if cases_seen[test] > fast_cases:
            item.add_marker(pytest.mark.slow)
