"""What the commands share: arguments, sweeps, exit codes, and the panels that they print."""
