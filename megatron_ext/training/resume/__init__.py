"""Decide which checkpoint a run starts from, with which edit, and whether its optimizer state fits."""
