"""Compare each arm with its baseline, and report it."""
