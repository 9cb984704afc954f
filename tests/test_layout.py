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


def test_only_compat_wraps_a_librarys_function_and_nothing_rests_on_mocks_or_bytecode():
    for path, tree in MODULES.items():
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        names = {alias.name for node in imports for alias in node.names}
        names |= {node.module for node in imports if isinstance(node, ast.ImportFrom)}
        assert not names & {"unittest", "unittest.mock", "dis"}, path
        assert "wrap" not in names or "compat" in path.relative_to(ROOT).parts, path
