"""`predict`: a run's answer to every row of a file."""
