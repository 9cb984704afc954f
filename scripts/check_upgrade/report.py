"""List what has moved between the installed release of a library and another."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from .probe import Release
from .uses import Use


class Section(NamedTuple):
    title: str
    needs_a_change: bool
    entries: dict[str, str]
    """A name -> what to know about it."""


def what_moved(old: Release, new: Release, uses: list[Use], members: dict[str, str]) -> list[Section]:
    """Only differences count, so a name that dirgeo tries in case it exists is never reported."""
    places = {use.name: use.place for use in reversed(uses)}
    places |= {use.name: use.place for use in uses if use.replaced}
    lacking = {
        name: "; ".join(filter(None, [places.get(name), why]))
        for name, why in new.missing.items()
        if name not in old.missing and not _has_missing_owner(name, new)
    }
    calls = {
        f"{use.name} at {use.place}": why
        for use, why in new.refused_calls.items()
        if use not in old.refused_calls
    }
    parameters = {
        name: f"{places[name]}; {_parameter_changes(before, new.parameters[name])}"
        for name, before in old.parameters.items()
        if new.parameters.get(name, before) != before
    }
    code = {
        name: places[name]
        for name, digest in old.code.items()
        if new.code.get(name, digest) != digest and name not in parameters
    }
    named = {name.rpartition(".")[2] for name in lacking} | old.settings.keys()
    vanished = {word: members[word] for word in (old.defined & members.keys()) - new.words - named}
    sections = [
        Section("Names that it lacks", True, lacking),
        Section("Calls that it refuses", True, calls),
        Section("Members and keys that have left its source, perhaps a few by chance", True, vanished),
        Section("Functions that dirgeo patches or overrides, with other parameters", True, parameters),
        Section("Functions that dirgeo patches or overrides, with other code", False, code),
        *(_settings(old.settings, new.settings) if new.settings else ()),
    ]
    return [
        Section(title, needed, dict(sorted(entries.items())))
        for title, needed, entries in sections
        if entries
    ]


def _has_missing_owner(name: str, release: Release) -> bool:
    """A class that is gone is listed without its methods."""
    owner = name.rpartition(".")[0]
    return owner in release.missing and owner.rpartition(".")[2][:1].isupper()


def _parameter_changes(old: list[str], new: list[str]) -> str:
    changes = [f"-{name}" for name in old if name not in new] + [
        f"+{name}" for name in new if name not in old
    ]
    return " ".join(changes) or "in another order"


def _settings(old: dict[str, str], new: dict[str, str]) -> Iterator[Section]:
    yield Section("Settings that it lacks", True, dict.fromkeys(old.keys() - new.keys(), ""))
    # A new setting can change what a model computes, and an export would then not know of it.
    yield Section(
        "New settings, which dirgeo has not judged", True, dict.fromkeys(new.keys() - old.keys(), "")
    )
    changed = {name: f"{old[name]} -> {new[name]}" for name in old if new.get(name, old[name]) != old[name]}
    yield Section("Settings with another default", False, changed)


def as_text(sections: list[Section]) -> Iterator[str]:
    for title, _, entries in sections:
        yield f"\n{title} ({len(entries)}):"
        if any(entries.values()):
            yield from (f"  {name}  ({detail})" for name, detail in entries.items())
        else:
            yield textwrap.fill(", ".join(entries), 110, initial_indent="  ", subsequent_indent="  ")
