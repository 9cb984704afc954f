"""Copy the code that an edited model needs into its folder."""

import re
from pathlib import Path

from ...families import EDIT_POINTS

ENTRY = "modeling_dirgeo"
_IMPORT = re.compile(r"^from (\.+)((?:\w+\.)*)(\w+) import ", re.MULTILINE)
_LISTING = (
    "\n\nif False:  # transformers 4 copies only what this file names, and would fail before its message\n"
)


def imported_sources(entry: Path) -> dict[str, str]:
    """Return the text of a module and of all that it imports, by file name, each import made a sibling's.

    transformers follows only imports of the form `from .sibling import`.
    """
    pending, texts = [entry], {}
    sources: dict[str, Path] = {}
    while pending:
        source = pending.pop()
        assert sources.setdefault(source.name, source) == source, f"two carried modules are {source.name}"
        if source.name not in texts and source.is_file():
            text = source.read_text(encoding="utf-8")
            texts[source.name] = _IMPORT.sub(r"from .\3 import ", text)
            for dots, packages, name in _IMPORT.findall(text):
                pending.append(source.parents[len(dots) - 1].joinpath(*packages.split("."), f"{name}.py"))
    return texts


def write_code(folder: Path, model_type: str) -> None:
    """Write the entry module and all that it imports, from this package or from a saved model's copies."""
    texts = imported_sources(Path(__file__).with_name(f"{ENTRY}.py"))
    # The package `families` also holds their conversion. A saved model gets only its own edit points.
    own = {name: points for name, points in EDIT_POINTS.items() if name == model_type}
    texts["families.py"] = f"from .edit_points import Branch, EditPoints\n\nEDIT_POINTS = {own!r}\n"
    others = "".join(f"    from .{name[:-3]} import *\n" for name in sorted(texts) if name != f"{ENTRY}.py")
    texts[f"{ENTRY}.py"] = texts[f"{ENTRY}.py"].partition(_LISTING)[0] + _LISTING + others
    for name, text in texts.items():
        (folder / name).unlink(missing_ok=True)  # it may be a link into the Hub's cache
        (folder / name).write_text(text, encoding="utf-8")
