"""`compat/private_names.py` lists every private name of another library that the source uses."""

import ast
import pkgutil

from megatron_ext.compat.private_names import PRIVATE_NAMES, PRIVATE_ON_OBJECTS
from tests.support.ranks import ROOT, on_ranks

LISTED = {name for names in (*PRIVATE_NAMES.values(), *PRIVATE_ON_OBJECTS.values()) for name in names.split()}


def test_each_listed_name_exists():
    def missing():
        owners = {pkgutil.resolve_name(owner): names.split() for owner, names in PRIVATE_NAMES.items()}
        return [name for owner, names in owners.items() for name in names if not hasattr(owner, name)]

    assert on_ranks(missing) == [[]]


def test_each_name_that_the_source_uses_is_listed():
    own, used = {"_module", "_asdict", "_replace", "_exit"}, set()  # Python documents the last three
    for path in (ROOT / "megatron_ext").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    own.add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    own.add(name)
                case ast.Attribute(attr=name) | ast.alias(name) | ast.keyword(str(name)):
                    used.add(name)
                case ast.Call(ast.Name("wrap"), [_, ast.Constant(name)]):
                    used.add(name)
    assert {name for name in used - own if name.startswith("_") and not name.endswith("__")} <= LISTED
