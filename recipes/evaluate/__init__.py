"""The base model and the tuned one, measured on the same rows."""
