import os
from pathlib import Path

import psutil
import pytest
from torch.distributed import HashStore

from recipes.distributed import watchdog
from recipes.distributed.rendezvous import Rendezvous

pytestmark = pytest.mark.quick


def test_a_growing_file_is_work_where_the_system_counts_no_bytes(monkeypatch):
    """As on macOS, while another thread downloads."""
    monkeypatch.delattr(psutil.Process, "io_counters")
    dog = watchdog.Watchdog(Rendezvous(HashStore(), 0, 1), 300, print, follows_parent=False)
    monkeypatch.setattr(dog, "_watched_frame", lambda: None)
    monkeypatch.setattr(watchdog.traceback, "walk_stack", lambda _: ())
    with Path("weights.incomplete").open("wb", buffering=0) as file:
        before = dog._signs_of_work()
        assert dog._signs_of_work() == before
        file.write(os.urandom(3 << 20))
        assert dog._signs_of_work() != before
