"""Finds a base model's files, loads the model, and describes its parts and how its weights are held."""
