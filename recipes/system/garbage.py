"""Makes Python's garbage collector run seldom during start-up.

Otherwise a sixth of the time that the imports take goes to looking for garbage among objects that all stay.
"""

from __future__ import annotations

import gc

_USUAL = gc.get_threshold()
_SELDOM = (100_000, *_USUAL[1:])


def collect_seldom() -> None:
    """Make the garbage collector run seldom. Call this only in a process of our own, as it starts."""
    gc.set_threshold(*_SELDOM)


def collect_as_usual() -> None:
    """Undo `collect_seldom`. Call this before any weights are loaded, since garbage can then hold a GPU's memory."""
    if gc.get_threshold() == _SELDOM:
        gc.set_threshold(*_USUAL)
