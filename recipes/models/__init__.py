"""A base model: where its files are, and how its weights are held."""
