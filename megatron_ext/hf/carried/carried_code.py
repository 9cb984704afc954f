"""Copy the code that a model needs into its folder, for an edited model or the family of last resort."""

import re
from pathlib import Path

from ...families import EDIT_POINTS

ENTRY = "modeling_dirgeo"
OWN_TYPE, OWN_ENTRY = "megatron_gpt", "modeling_megatron_gpt"
"""The family of last resort, whose code is here and not in transformers."""
_IMPORT = re.compile(r"^from (\.+)((?:\w+\.)*)(\w+) import ", re.MULTILINE)
_LISTING = "\n\nif False:  # transformers copies only the files that it finds named\n"


def imported_sources(entry: Path) -> dict[str, str]:
    """Return the text of a module and of all the modules that it imports, by file name.

    Each import is rewritten as `from .sibling import`, the only form that transformers follows.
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


def write_code(folder: Path, model_type: str, is_edited: bool = True) -> None:
    """Write the entry module and all that it imports, from this package or from a saved model's copies."""
    entries = [f"{ENTRY}.py"] * is_edited + [f"{OWN_ENTRY}.py"] * (model_type == OWN_TYPE)
    texts = {
        name: x for entry in entries for name, x in imported_sources(Path(__file__).with_name(entry)).items()
    }
    # The package `families` also holds their conversion. A saved model gets only its own edit points.
    own = {name: points for name, points in EDIT_POINTS.items() if is_edited and name == model_type}
    imports = "from .edit_points import Branch, EditPoints\n\n" * is_edited
    texts["families.py"] = f"{imports}EDIT_POINTS = {own!r}\n"
    texts = {name: text.partition(_LISTING)[0] for name, text in texts.items()}
    others = "".join(f"    from .{name[:-3]} import *\n" for name in sorted(texts) if name != entries[0])
    texts[entries[0]] += _LISTING + others
    for name, text in texts.items():
        (folder / name).unlink(missing_ok=True)  # it may be a link into the Hub's cache
        (folder / name).write_text(text, encoding="utf-8")
