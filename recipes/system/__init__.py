"""Access to the host that does not depend on a run: its CPU, memory, processes, file permissions and secrets."""
