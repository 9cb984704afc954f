"""Refuse, before step 1, the flags, data and machines that would fail later or train wrongly.

A setting that conflicts with the edit itself is refused from `settings/table.py`.
"""
