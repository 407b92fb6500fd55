"""A run's folder: naming it, writing to it safely, and opening it again."""
