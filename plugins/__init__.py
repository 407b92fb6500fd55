"""Built-in plugins: one concern each, written against the same hooks as a user's."""
