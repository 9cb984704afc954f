"""Copy the code that an edited model needs into its folder."""

import re
from pathlib import Path

ENTRY = "modeling_dirgeo"

# transformers follows only imports of the form `from .sibling import`, and only within one folder.
_IMPORT = re.compile(r"^from (\.\.geometry)?\.(\w+) import ", re.MULTILINE)


def write_code(folder: Path) -> None:
    """Works alike from the installed package and from a saved model's own copies."""
    pending, written = [Path(__file__).with_name(f"{ENTRY}.py")], set()
    while pending:
        if (source := pending.pop()) in written:
            continue
        written.add(source)
        text = source.read_text(encoding="utf-8")
        for in_geometry, name in _IMPORT.findall(text):
            pending.append((source.parents[1] / "geometry" if in_geometry else source.parent) / f"{name}.py")
        target = folder / source.name
        target.unlink(missing_ok=True)  # it may be a link into the Hub's cache
        target.write_text(_IMPORT.sub(r"from .\2 import ", text), encoding="utf-8")
