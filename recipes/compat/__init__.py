"""All that leans on a library's insides. `checks.py` lists it, and says at start-up if any is gone."""
