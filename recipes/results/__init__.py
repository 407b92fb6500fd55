"""What a run tells its user: the opening panel, the summary and the closing lines."""
