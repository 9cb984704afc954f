"""Hold the code that an edited model carries in its folder, with the parts of `geometry` that it imports.

It runs where only torch and transformers are installed, and must stay valid Python 3.10.
"""
