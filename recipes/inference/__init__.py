"""A finished run's model at work: loading it, and generating with it."""
