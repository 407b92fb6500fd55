"""Code that relies on private parts of libraries. `checks.py` lists them, and says at start-up if any is gone."""
