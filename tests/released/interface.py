"""Describe dirgeo's public interface as plain data: its names, their arguments, and every flag."""

import argparse
import dataclasses
import inspect
import pkgutil

from megatron_ext.cli.main import build_parser
from megatron_ext.compat import prepare_megatron
from megatron_ext.settings.foreign import NEEDLESS, REPLACED, TRANSLATED
from scripts.public_names import PUBLIC


def describe():
    """It imports Megatron, so call it in a process of its own."""
    prepare_megatron()
    from megatron_ext.training.flags import add_flags

    names = {}
    for module, members in PUBLIC.items():
        for member in members.split():
            path = f"megatron_ext{module}:{member}"
            names |= _signatures(path, pkgutil.resolve_name(path))
    (commands,) = (action.choices for action in build_parser()._actions if action.dest == "command")
    parsers = {**commands, "pretrain_gpt_dirgeo.py": add_flags(argparse.ArgumentParser())}
    flags = {
        f"{command} {flag}": _flag(action)
        for command, parser in parsers.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }
    # These are taken off the command line before the parser sees it, with or without a value.
    for key in (*TRANSLATED, *NEEDLESS, *REPLACED):
        flags[f"pretrain_gpt_dirgeo.py {key}"] = _flag(
            argparse.Action([], "", "?", default=argparse.SUPPRESS)
        )
    return {"names": names, "flags": flags}


def _signatures(path, value):
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return {path: []}
    found = {path: [_parameter(x) for x in inspect.signature(value).parameters.values()]}
    for name in vars(value) if isinstance(value, type) else ():
        if not name.startswith("_"):
            found |= _signatures(f"{path}.{name}", getattr(value, name))
    return found


def _parameter(parameter):
    """As it is written in a definition, with a star if it can only be given by keyword."""
    default = parameter.default
    is_plain = not (callable(default) or dataclasses.is_dataclass(default))
    value = "" if default is parameter.empty else f"={default!r}" if is_plain else "=..."
    return "*" * (parameter.kind is parameter.KEYWORD_ONLY) + parameter.name + value


def _flag(action):
    choices = [f"choice={choice}" for choice in action.choices or ()]
    return [f"values={action.nargs}", f"required={action.required}", f"default={action.default}", *choices]
