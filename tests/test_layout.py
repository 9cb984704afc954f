"""What import-linter cannot check of the source's layout."""

import ast
from collections import Counter

from tests.support.ranks import ROOT

MODULES = {path: ast.parse(path.read_bytes()) for path in (ROOT / "megatron_ext").rglob("*.py")}


def test_no_two_public_classes_share_a_name():
    classes = (node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(classes).items() if count > 1 and name[0] != "_"] == []


def test_every_module_begins_with_one_sentence_on_what_it_does():
    first_lines = {path: (ast.get_docstring(tree) or "").partition("\n")[0] for path, tree in MODULES.items()}
    assert [path for path, line in first_lines.items() if not line.endswith(".")] == []
