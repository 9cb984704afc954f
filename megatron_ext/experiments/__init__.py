"""Plan an A/B, run it, read its runs and compare them. This package owns the folder of runs."""
