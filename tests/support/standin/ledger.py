"""What the GPU was asked for: launches, the bytes that they read and write, and the times that the host waited."""

import sys
import weakref
from collections import Counter, defaultdict
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_NOT_THE_CAUSE = (str(Path(torch.__file__).parent), str(_HERE))
_PASSES = {"training_step", "compute_ref_log_probs"}  # TRL's


class Allocations:
    """The bytes of the tensors that are on a GPU now, and the most that there have been."""

    def __init__(self):
        self.now = self.most = 0
        self._known = weakref.WeakSet()

    def note(self, tensors):
        for storage in {tensor.untyped_storage() for tensor in tensors}:
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.now += size
        self.most = max(self.most, self.now)


class Ledger:
    def __init__(self):
        self.launches, self.bytes, self.waits = Counter(), Counter(), Counter()
        self.arrivals = defaultdict(int)  # the bytes that each device was sent
        self.pinned = Counter()  # the bytes of host memory that were "asked" for as such, and that were "taken"

    def pin(self, size):
        """torch's allocator of pinned memory rounds each block up to a power of two."""
        self.pinned.update(asked=size, taken=1 << (size - 1).bit_length())

    def launch(self, name, read, written=()):
        self.launches[name] += 1
        for tensors in (read, written):  # an expanded tensor is only as large as its storage
            self.bytes[name] += sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in set(tensors))

    def wait(self, why):
        frames, frame = [], sys._getframe()
        while frame := frame.f_back:
            frames.append(frame)
        cause = next(one for one in frames if not one.f_code.co_filename.startswith(_NOT_THE_CAUSE))
        is_in_pass = any(one.f_code.co_name in _PASSES and "/trl/" in one.f_code.co_filename for one in frames)
        file = cause.f_code.co_filename.removeprefix(f"{_HERE.parents[2]}/").rpartition("site-packages/")[2]
        node = torch._C._current_autograd_node()
        self.waits[f"{file}:{cause.f_lineno}", node.name() if node else why, is_in_pass] += 1

    def as_json(self):
        waits = [
            {"place": at, "why": why, "in_pass": inside, "times": n} for (at, why, inside), n in self.waits.items()
        ]
        return {
            "launches": dict(self.launches),
            "bytes": dict(self.bytes),
            "waits": waits,
            "arrivals": dict(self.arrivals),
            "pinned": dict(self.pinned),
        }
