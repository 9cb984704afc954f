"""Compare runs that differ in their edit, paired by seed: the A/B report."""
