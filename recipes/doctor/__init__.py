"""Checks of a machine, and real runs of a tiny model on its devices, each held against a plain one."""
