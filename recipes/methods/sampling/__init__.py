"""What the methods share that train on replies which the model samples itself."""
