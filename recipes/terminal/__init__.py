"""Output to the user's terminal. Any layer may print through this package."""
