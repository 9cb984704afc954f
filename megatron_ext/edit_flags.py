"""Add the flags that describe an `Edit`: `--dirgeo-site` for the launch script, `--site` for commands."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from .compat.patching import patch
from .geometry.edit import SCOPES

# `Edit` field -> flag, without its prefix.
FLAGS = {
    "sites": "site",
    "parallel_scale": "parallel-scale",
    "perp_scale": "perp-scale",
    "scope": "scope",
    "layers": "layers",
}


def accept_negative_values(parser: argparse.ArgumentParser) -> None:
    """Make argparse read "-4:" and "-1e-3" as values, as Python 3.14 does, and not as unknown flags."""
    patch(parser, _negative_number_matcher=re.compile(r"-\.?\d"))


def add_edit_flags(parser: argparse.ArgumentParser, sites: Sequence[str], prefix: str = "") -> None:
    """Add the flags. Each defaults to None, so that an omitted flag differs from one set to the default."""
    accept_negative_values(parser)
    group = parser.add_argument_group("dirgeo edit")
    options: dict[str, dict[str, Any]] = {
        "sites": {"nargs": "+", "choices": sites, "help": "where to edit; one value site at most"},
        "parallel_scale": {"type": float, "help": "factor on the parallel part (default 0: remove it)"},
        "perp_scale": {"type": float, "help": "factor on the perpendicular part (default 1)"},
        "scope": {"choices": SCOPES, "help": "value sites: project each head (default) or all heads jointly"},
        "layers": {"help": '0-based indices and Python slices: "1:", "-4:", "0,2,8:12" (default all)'},
    }
    for field, flag in FLAGS.items():
        group.add_argument(f"--{prefix}{flag}", **options[field])


def given_edit_flags(args: argparse.Namespace, prefix: str = "") -> dict[str, Any]:
    """The flags that the user gave, as keyword arguments of `Edit`."""
    values = {field: getattr(args, f"{prefix}{flag}".replace("-", "_")) for field, flag in FLAGS.items()}
    return {field: value for field, value in values.items() if value is not None}
