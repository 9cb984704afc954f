"""Measure how much of each update is parallel, by layer and by head."""
