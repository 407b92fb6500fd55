"""Loads a finished run's model, and generates replies with it."""
