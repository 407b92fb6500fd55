"""DPO: tuning on pairs of a better and a worse reply. `recipes/dpo.py` puts these parts together."""
