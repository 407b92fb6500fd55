"""What trainers share: steps and micro-batches, loading, progress, checkpoints and saving."""
