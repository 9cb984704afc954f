"""Note all that a folder holds, to show that a command has left it alone."""

import os
from pathlib import Path


def snapshot(folder):
    paths = (Path(root, name) for root, folders, files in os.walk(folder) for name in folders + files)
    return {path: _content(path) for path in paths}


def _content(path):
    return path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
