"""Patch other libraries on a machine that has no GPU."""
