"""What the user sees. Any layer may speak through it."""
