"""Distillation: learning the distribution of a teacher. `recipes/distill.py` puts these parts together."""
