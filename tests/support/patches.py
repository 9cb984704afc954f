"""Run without one of the patches in `compat/`, to see that its fault is still there."""

import ast
from importlib import import_module

from tests.support.checks import ROOT

FOLDER = ROOT / "megatron_ext" / "compat"


def documented_patches():
    """Each function whose docstring gives an upstream fault -> its module under `compat`."""
    return {
        node.name: ".".join(path.relative_to(FOLDER).with_suffix("").parts)
        for path in FOLDER.glob("*/*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef) and "\nUpstream: " in (ast.get_docstring(node) or "")
    }


def leave_out(name):
    """Call it on a rank, before the launch: `before=partial(leave_out, "create_sgd_state")`."""
    module = import_module(f"megatron_ext.compat.{documented_patches()[name]}")
    if hasattr(module, "PATCHES"):
        module.PATCHES.remove(getattr(module, name))
    else:
        setattr(module, name, lambda *args: None)
