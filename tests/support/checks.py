"""Checks that pytest's own process cannot import, because they need Megatron or Transformer Engine."""

import re
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]


def check_names(module):
    """The `check_*` functions of a module, read from its text."""
    source = ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text()
    return re.findall(r"^def (check_\w+)", source, re.MULTILINE)


def run_check(module, name, *arguments):
    return getattr(import_module(module), name)(*arguments)
