"""What a plugin or a recipe is written against. It imports nothing else of Tunewright's."""
