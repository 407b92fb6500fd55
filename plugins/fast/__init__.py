"""The parts of the fast path. `plugins.speed` puts them in place, checks them, and turns on those that pass."""
