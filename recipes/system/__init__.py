"""What is asked of the host, whatever the run: its CPU, its memory, its secrets."""
