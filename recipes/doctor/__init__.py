"""Checks a machine, and compares real runs of tiny models on its devices with plain reference runs."""
