"""The processes of a run: starting them, joining them, and ending all when one fails."""
