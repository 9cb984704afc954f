"""Read flags from the YAML files that are passed with --config, and write such files.

YAML only gives the file its structure. Each value stays text until the command's own parser reads it, so a
value means what it would mean if it were typed.
"""

import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from .errors import DirgeoError, explaining
from .formats import CONFIG
from .redaction import redacted

FLAG, CONFIG_FILE = "--config", "config.yaml"
OWNER_FILE = ".dirgeo-run"
"""This file marks a --save folder."""
OFF = "false"
_HEADER = re.compile(
    rf"# Written by dirgeo \(format {CONFIG.name}, version (\d+)(?:, digest )?(\w*).*\n".encode()
)
_LISTS_IN_ONE_WORD = {
    **dict.fromkeys(("--split", "--window-size", "--dirgeo-layers", "--phase-transition-iterations"), "{}"),
    **dict.fromkeys(
        ("--moe-layer-freq", "--no-rope-freq", "--window-attn-skip-freq", "--linear-attention-freq"), "[{}]"
    ),
}
"""These flags take a list as one word with commas."""
_SHAPE = "Write one `flag: value` on each line, and put a value that has a colon in quotes."


class Entry(NamedTuple):
    """A flag, as a file or the command line gives it."""

    flag: str
    values: list[str] | None
    """Empty for a switch that is on. None if the file unsets the flag with `null`."""
    place: str | None = None
    """The file and the line. None if it was typed."""
    sections: "dict[str, list[Entry] | str] | None" = None
    """In place of values: the named parts under a key, such as the arms of an A/B."""

    @property
    def words(self) -> list[str]:
        """Return the command-line words. A value that starts with a dash is joined to its flag with `=`."""
        if self.values is None:
            return []
        is_dashed = len(self.values) == 1 and self.values[0].startswith("-")
        return [f"{self.flag}={self.values[0]}"] if is_dashed else [self.flag, *self.values]


def split_flags(words: Iterable[str]) -> list[Entry]:
    """Split a command line into flags, each with its values. A word before any flag counts as a flag."""
    groups: list[list[str]] = []
    for word in words:
        # As argparse does, treat a word with a space in it as a value.
        if word.startswith("--") and " " not in word.partition("=")[0]:
            groups.append(word.split("=", 1))
        elif groups and word != "-h":
            groups[-1].append(word)
        else:
            groups.append([word])
    return [Entry(flag, values) for flag, *values in groups]


def with_configs(words: Iterable[str]) -> list[Entry]:
    """Return the flags of the --config files, and then the typed flags. Later flags override earlier ones."""
    typed = split_flags(words)
    if any(entry.flag == FLAG and not entry.values for entry in typed):
        raise DirgeoError(f"{FLAG} needs the name of a YAML file.")
    paths = [Path(path) for entry in typed if entry.flag == FLAG for path in entry.values or ()]
    typed_flags = {dashed(entry.flag) for entry in typed} - {"--dirgeo-change"}  # declarations add up
    later = {dashed(entry.flag): entry for entry in typed}
    from_files: dict[str, Entry] = {}
    files = [(path, read_config(path)) for path in paths]
    for index, (path, entries) in enumerate(files):
        overrides = {entry.flag: entry for _, each in files[index + 1 :] for entry in each} | later
        own = _for_another_run(entries, overrides) if _is_of_a_run(path) else entries
        from_files |= {entry.flag: entry for entry in own}
    return [
        *(entry for flag, entry in from_files.items() if flag not in typed_flags),
        *(entry for entry in typed if entry.flag != FLAG),
    ]


def _for_another_run(entries: list[Entry], overrides: dict[str, Entry]) -> list[Entry]:
    """Drop the flags that belong only to the saved run, if `overrides` start a different run."""
    given = {entry.flag: entry for entry in entries}
    dropped = ["--ckpt-step", "--finetune"] if "--load" in overrides else []  # tied to the old --load
    old, new = (x["--save"].values if "--save" in x else None for x in (given, overrides))
    if old and new and Path(old[0]).resolve() != Path(new[0]).resolve():
        dropped += ["--dirgeo-record", "--wandb-run-id"]
        if board := given.get("--tensorboard-dir"):
            given[board.flag] = board._replace(values=[str(Path(new[0], "tensorboard"))])
    return [entry for flag, entry in given.items() if flag not in dropped]


def words_of(entries: Sequence[Entry]) -> list[str]:
    """Return a command line, without the switches that are turned off in the end."""
    last = {entry.flag: entry for entry in entries}
    return [word for entry in entries if last[entry.flag].values != [OFF] for word in entry.words]


def dashed(flag: str) -> str:
    return flag.replace("_", "-")


def read_config(path: Path) -> list[Entry]:
    with explaining(f"Cannot read {FLAG} {path}", kinds=(OSError,)):
        content = path.read_bytes()
    with explaining(
        f"{path} cannot be read as YAML in UTF-8 or UTF-16", _SHAPE, (yaml.YAMLError, RecursionError)
    ):
        root = yaml.compose(content, Loader=yaml.CBaseLoader)
        if root is None or root.value == "":
            raise DirgeoError(
                f"{FLAG} {path} holds no flags. Check that you saved the file, or leave it out."
            )
        entries = _entries(root, path)
    if header := _HEADER.match(content):
        CONFIG.upgrade({"version": int(header[1])}, path)
    if not _is_of_a_run(path):
        return entries
    # A run's config file resumes the run in its own folder, even after that folder is moved or copied.
    homes = [Path(home) for entry in entries if entry.flag == "--save" for home in entry.values or ()]

    def moved(value: str) -> str:
        home = next(filter(Path(value).is_relative_to, homes), None)
        return str(path.parent / Path(value).relative_to(home)) if home else value

    return [entry._replace(values=entry.values and list(map(moved, entry.values))) for entry in entries]


def _entries(node: yaml.Node, path: Path) -> list[Entry]:
    if not isinstance(node, yaml.MappingNode):
        raise DirgeoError(f"{_place(node, path)}: expected a YAML mapping of flags to values. {_SHAPE}")
    entries: dict[str, Entry] = {}
    for key, value in node.value:
        flag, place = dashed(f"--{str(key.value).strip().lstrip('-')}"), _place(key, path)
        if flag == FLAG:
            raise DirgeoError(f"{place}: a config file cannot include another one. Pass each with {FLAG}.")
        if flag in entries:
            raise DirgeoError(f"{place}: {key.value} is set in {entries[flag].place} too. Keep one of them.")
        entries[flag] = _entry(flag, value, place, path)
    return list(entries.values())


def _entry(flag: str, node: yaml.Node, place: str, path: Path) -> Entry:
    if isinstance(node, yaml.MappingNode):
        parts = {
            str(name.value): part.value if isinstance(part, yaml.ScalarNode) else _entries(part, path)
            for name, part in node.value
        }
        if len(parts) < len(node.value):
            raise DirgeoError(f"{place}: two entries under this key have the same name. Rename one.")
        return Entry(flag, [], place, parts)
    if isinstance(node, yaml.SequenceNode):
        values = list(_scalars(node, path))
        if values and (form := _LISTS_IN_ONE_WORD.get(flag)):
            values = [form.format(",".join(values))]
        return Entry(flag, values or None, place)
    if not (node.style or node.value):
        raise DirgeoError(f"{place}: {flag} has no value. Add a value, or write null to unset it.")
    meanings: dict[str, list[str] | None] = {"true": [], "false": [OFF], "null": None, "~": None}
    if not node.style and node.value.lower() in meanings:
        return Entry(flag, meanings[node.value.lower()], place)
    return Entry(flag, list(_scalars(node, path)), place)


def _scalars(node: yaml.Node, path: Path) -> Iterator[str]:
    """Yield the values, and flatten nested lists such as pairs of a weight and a path."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _scalars(item, path)
    elif isinstance(node, yaml.ScalarNode):
        # Expand ~ as a shell does, unless the value is in quotes.
        yield node.value if node.style else os.path.expanduser(node.value)  # noqa: PTH111
    else:
        raise DirgeoError(f"{_place(node, path)}: a list may hold only values. {_SHAPE}")


def _place(node: yaml.Node, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


@contextmanager
def naming_places(entries: Iterable[Entry]) -> Iterator[None]:
    """If a line of an error starts with a flag from a file, prefix it with that file and line number."""
    places = {entry.flag: entry.place for entry in entries}
    try:
        yield
    except DirgeoError as error:
        lines = str(error).splitlines()
        found = [
            places.get(dashed(flag[1])) if (flag := re.match(r"\s*(--[\w-]+)", x)) else None for x in lines
        ]
        if any(found):
            error.args = (
                "\n".join(f"{at}: {line}" if at else line for at, line in zip(found, lines, strict=True)),
            )
        raise


def is_written_by_dirgeo(path: Path) -> bool:
    """Return whether dirgeo wrote the file and nobody has edited it since.

    An edited file belongs to the user. dirgeo reads it literally, and never replaces it.
    """
    content = path.read_bytes() if path.is_file() else b""
    header = _HEADER.match(content)
    return header is not None and header[2].decode() == _digest(content[header.end() :])


def _is_of_a_run(path: Path) -> bool:
    return path.name == CONFIG_FILE and (path.parent / OWNER_FILE).exists() and is_written_by_dirgeo(path)


def _digest(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


class _Dumper(yaml.SafeDumper):
    def choose_scalar_style(self) -> str:
        """Put quotes around a value whose ~ must stay."""
        return '"' if self.event.value.startswith("~") else super().choose_scalar_style()


def config_text(entries: Iterable[Entry], purpose: str) -> str:
    """Return the text of a config file with these flags. A flag whose value holds a secret is left out."""
    content: dict[str, Any] = {}
    for entry in entries:
        key = dashed(entry.flag).removeprefix("--")
        if entry.values is None or redacted(entry.words) != entry.words:
            content.pop(key, None)
        elif entry.values in ([], [OFF]):
            content[key] = not entry.values
        else:
            values = [_as_number(value) for value in entry.values]
            content[key] = values[0] if len(values) == 1 else values
    text = yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9)
    stamp = f"format {CONFIG.name}, version {CONFIG.version}, digest {_digest(text.encode())}"
    return f"# Written by dirgeo ({stamp}). {purpose}\n{text}"


def _as_number(text: str) -> str | int | float:
    """Return a number only if it is written as Python writes it, so that the text stays the same."""
    if (
        re.fullmatch(r"-?\d{1,30}(\.\d+)?", text)
        and str(number := (float if "." in text else int)(text)) == text
    ):
        return number
    return text
