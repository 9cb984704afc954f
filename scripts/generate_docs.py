"""Write the parts of the manual that come from the source. Run it as `make docs`.

Each goes between `<!-- generated: NAME -->` and `<!-- end -->`. A test fails when one is out of date.
"""

import inspect
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from textwrap import fill
from typing import Any

from megatron_ext.compat import prepare_megatron
from megatron_ext.settings.foreign import NEEDLESS, REPLACED, TRANSLATED
from megatron_ext.settings.table import ROWS

from .public_names import PUBLIC

DOCS = Path(__file__).parents[1] / "docs"
REFUSED_VALUES = {
    "attention_dropout": " above 0",
    "experimental_attention_variant": " other than a delta net",
    "attention_backend": " `flash` or `unfused`",
}


def conflicts() -> str:
    labels = defaultdict(list)
    for setting in ROWS:
        for conflict in setting.conflicts:
            labels[conflict.sites, conflict.reason, conflict.remedy].append(
                f"`{setting.label(conflict)}`{REFUSED_VALUES.get(setting.name, '')}"
            )
    rows = (
        f"| {', '.join(names)} | {_listed(list(sites))} | {reason[0].upper()}{reason[1:]} | {_code(remedy)} |"
        for (sites, reason, remedy), names in labels.items()
    )
    return "\n".join(["| Setting | Refused at | Why | Remedy |", "|---|---|---|---|", *rows])


def unexportable() -> str:
    names = [row.name for row in ROWS if not row.exportable and not row.name.startswith("_")]
    return fill(f"{_listed(sorted(names))}.", 120)


def foreign() -> str:
    fates = defaultdict(list)
    for flag, modern in TRANSLATED.items():
        fates[f"Translated as `{modern}`"].append(flag)
    for flag, reason in NEEDLESS.items():
        fates[f"No effect: {_code(reason)}"].append(flag)
    for flag, remedy in REPLACED.items():
        fates[f"Refused. {_code(remedy)}"].append(flag)
    rows = (f"| {_listed(flags)} | {fate} |" for fate, flags in fates.items())
    return "\n".join(["| Flag | Here |", "|---|---|", *rows])


def api() -> str:
    prepare_megatron()
    parts = []
    for module, names in PUBLIC.items():
        parts.append(f"## `megatron_ext{module}`")
        for name in names.split():
            parts += _describe(name, pkgutil.resolve_name(f"megatron_ext{module}:{name}"))
    return "\n\n".join(parts)


def _describe(name: str, value: Any) -> Iterator[str]:
    if not callable(value):
        yield f"### `{name}`\n\n`{value!r}`"
        return
    yield f"### `{name}`"
    if not (isinstance(value, type) and issubclass(value, Exception)):
        yield f"```text\n{_signature(name, value)}\n```"
    yield _sections_as_lists(inspect.getdoc(value) or "")
    members = [x for x in (vars(value) if isinstance(value, type) else ()) if not x.startswith("_")]
    if lines := [line for member in members if (line := _member(member, getattr(value, member)))]:
        yield "Members:\n\n" + "\n".join(lines)


def _sections_as_lists(docstring: str) -> str:
    """Turn a docstring's `Args:` and `Raises:` into Markdown."""
    text = re.sub(r"(?m)^ {4}(\w+):", r"- `\1`:", docstring).replace("\n" + " " * 8, "\n  ")
    return text.replace("\nArgs:\n", "\nParameters:\n\n").replace("\nRaises:\n", "\nRaises:\n\n")


def _member(name: str, value: Any) -> str | None:
    if not (inspect.isroutine(value) or isinstance(value, property)):
        return None
    summary = (inspect.getdoc(value) or "").partition("\n")[0]
    return f"- `{name if isinstance(value, property) else _signature(name, value)}`: {summary}".rstrip(": ")


def _signature(name: str, value: Any) -> str:
    """Format a call without annotations, whose full module paths would bury the names."""
    plain = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"<[^=]*>|\(Edit\(.*\),\)", "...", str(inspect.Signature(plain)))
    return fill(name + text, 110, subsequent_indent="    ")


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _code(message: str) -> str:
    """Set the flags of a terminal's message in code font, with their values."""
    flag = r"--[\w-]+( (?!(or|and|to|in|for|with|on|is|has|if|as|too|alone)\b)[\w.]*\w)?"
    return re.sub(rf"{flag}( {flag})*", r"`\g<0>`", message)


def updated_pages() -> dict[Path, str]:
    def regenerate(block: re.Match[str]) -> str:
        generate = {each.__name__: each for each in (api, conflicts, foreign, unexportable)}[block[1]]
        return f"<!-- generated: {block[1]} -->\n{generate()}\n<!-- end -->"

    pattern = re.compile(r"<!-- generated: (\w+) -->.*?<!-- end -->", re.DOTALL)
    return {page: pattern.sub(regenerate, page.read_text(encoding="utf-8")) for page in DOCS.rglob("*.md")}


if __name__ == "__main__":
    for page, text in updated_pages().items():
        page.write_text(text, encoding="utf-8")
