"""What both trainers share: steps and passes, loading, progress, checkpoints and saving."""
