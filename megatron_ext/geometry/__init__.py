"""The edit, its mathematics and its kernels.

The modules here import each other by flat relative name, so that an exported model can carry copies.
"""
