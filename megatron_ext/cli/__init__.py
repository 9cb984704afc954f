"""Provide the `dirgeo` command."""
