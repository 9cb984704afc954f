"""Turn the QKV projection's output into attention's inputs in one pass, and its gradient in another.

An exported model carries nothing from this package.
"""
