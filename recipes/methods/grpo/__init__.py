"""GRPO: tuning on sampled replies, by their rewards. `recipes/grpo.py` puts these parts together."""
