"""The A/B report: runs that differ in their edit, paired by seed."""
