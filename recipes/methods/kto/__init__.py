"""KTO: tuning on replies that are marked good or bad. `recipes/kto.py` puts these parts together."""
