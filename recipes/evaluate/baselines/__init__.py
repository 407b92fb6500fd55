"""What could be had without tuning, and whether the tuned model beats it."""
