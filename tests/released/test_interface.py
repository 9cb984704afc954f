"""What the docs show is listed as public, and can be imported."""

import ast
import pkgutil
import re

from scripts.public_names import PUBLIC
from tests.support.ranks import ROOT, on_ranks


def test_every_public_name_can_be_imported():
    paths = [f"megatron_ext{module}:{name}" for module, names in PUBLIC.items() for name in names.split()]
    [found] = on_ranks(lambda: [pkgutil.resolve_name(path) is not None for path in paths])
    assert found == [True] * len(paths)


def test_whatever_is_exported_or_shown_is_listed_as_public():
    listed = {f"megatron_ext{module}.{name}" for module, names in PUBLIC.items() for name in names.split()}
    shown = set()
    for path in (*ROOT.glob("docs/**/*.md"), ROOT / "README.md"):
        for module, names in re.findall(r"from (megatron_ext\S*) import (.+)", path.read_text()):
            shown |= {f"{module}.{name.split()[0]}" for name in names.split(",")}
    for path in (ROOT / "megatron_ext").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for names in re.findall(r"^__all__ = (\[.*?\])", path.read_text(), re.DOTALL | re.MULTILINE):
            shown |= {f"{module}.{name}" for name in ast.literal_eval(names)}
    assert shown - listed == set()
