"""Define the edit, its mathematics and its kernels.

An exported model carries copies of most modules here, so they must stay valid Python 3.10.
"""
