"""Makes `generate` on a CPU behave as it does on Apple's GPU, where it makes one pass too many and then undoes it."""

import torch
from transformers.generation.utils import DeferredStopCheck


class _Event:
    """The CPU has no queue of work to wait for."""

    def __init__(self, **_):
        pass

    def record(self):
        pass

    def synchronize(self):
        pass


def stop_one_pass_late(monkeypatch):
    monkeypatch.setattr(torch, "Event", _Event)
    monkeypatch.setattr(DeferredStopCheck, "is_supported", lambda *_, **__: True)
