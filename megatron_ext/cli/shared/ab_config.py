"""Turn the files passed to `dirgeo ab --config` into that command's options and Megatron's flags."""

import argparse
import shlex
from collections.abc import Callable, Sequence

from ...config_file import FLAG, OFF, Entry, split_flags, with_configs, words_of
from ...errors import DirgeoError, explaining

_NAMED_FLAGS = {"--arms": "--arm", "--arm": "--arm", "--sizes": "--size", "--size": "--size"}


def expand_ab_command(
    add_options: Callable[[argparse.ArgumentParser], None], words: Sequence[str]
) -> tuple[list[str], list[Entry]]:
    """Return the words after `dirgeo ab` with no --config among them, and the entries of its files."""
    end = words.index("--") if "--" in words else len(words)
    own, megatrons = split_flags(words[:end]), split_flags(words[end + 1 :])
    files = [word for entry in (*own, *megatrons) if entry.flag == FLAG for word in entry.words]
    if not files:
        return list(words), []
    entries = with_configs(files)
    add_options(parser := argparse.ArgumentParser())
    parser.add_argument("--json")
    typed = {entry.flag for entry in own} | {entry.flag for entry in megatrons} & {"--lr"}
    options: list[str] = []
    flags: list[Entry] = []
    for entry in entries:
        if (flag := _NAMED_FLAGS.get(entry.flag)) is not None:
            options += [] if flag in typed else [f"{flag}={text}" for text in _named_flags(entry)]
        elif entry.sections is not None:
            raise DirgeoError(
                f"{entry.place}: only `arms` and `sizes` may have nested keys. Write every other flag at "
                "the top level."
            )
        elif _is_option(entry, parser):
            options += [] if entry.flag in typed else words_of([entry])
        else:
            flags.append(entry)
    options += words_of([entry for entry in own if entry.flag != FLAG])
    replaced = {entry.flag for entry in megatrons} | typed & {"--lr"}
    flags = [entry for entry in flags if entry.flag not in replaced] + [
        x for x in megatrons if x.flag != FLAG
    ]
    return [*options, "--", *(word for entry in flags for word in entry.words)], entries


def _is_option(entry: Entry, parser: argparse.ArgumentParser) -> bool:
    """Return whether `entry` is an option of `dirgeo ab`, and not a flag of Megatron.

    Both have --lr. A single rate is Megatron's flag, and a list of rates is a sweep.
    """
    if entry.flag == "--lr":
        return len(entry.values or ()) > 1
    return entry.flag in parser._option_string_actions


def _named_flags(entry: Entry) -> list[str]:
    """Return NAME=FLAGS for each arm or size. The flags are one string, or keys as at the top level."""
    if entry.sections is None:
        return [] if entry.values == [OFF] else entry.values or []
    texts = []
    for name, part in entry.sections.items():
        with explaining(
            f"{entry.place}: cannot split the flags of {name} into shell words", kinds=(ValueError,)
        ):
            flags = (
                split_flags(shlex.split(part) if part not in ("null", "~") else [])
                if isinstance(part, str)
                else part
            )
        if nested := next((each for each in flags if each.sections is not None), None):
            raise DirgeoError(f"{nested.place}: a flag cannot have nested keys. Use a value or a list.")
        if taken_back := next((each for each in flags if each.values is None), None):
            raise DirgeoError(
                f"{taken_back.place}: {name} cannot unset {taken_back.flag} with null. Move that flag from "
                "the top level to each arm or size that needs it."
            )
        texts.append(f"{name}={shlex.join(word for each in flags for word in each.words)}")
    return texts
