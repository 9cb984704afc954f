"""Describe a checkpoint, a run, an A/B, an export or token files.

It prints the step, the tokens, the edit at that step, the ramp, the parent and the family. For a run that is
training, it adds the speed, the last save and the time left.
"""

import argparse
import json
import shlex
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from ...geometry.edit import Edit
from ...geometry.ramp import Ramp
from ..shared import console

_SECONDS_BETWEEN_LOOKS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH")
    about = "print again after each change, until nothing is training. With --json, print one object per line"
    parser.add_argument("--follow", action="store_true", help=about)


def run(args: argparse.Namespace) -> None:
    from ...info.paths import describe
    from ...info.runs import RUNNING

    shown = None
    while True:
        facts = describe(args.path)
        runs = [facts, *facts.get("runs", {}).values()]
        if (
            progress := [(x["step"], x.get("state"), (x.get("last_save") or {}).get("step")) for x in runs]
        ) != shown:
            shown = progress
            _print(facts, args)
        if not (args.follow and any(each.get("state") == RUNNING for each in runs)):
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _print(facts: dict[str, Any], args: argparse.Namespace) -> None:
    if args.json and args.follow:
        print(json.dumps(facts), flush=True)
    elif args.json:
        console.print_json(facts)
    else:
        if args.follow:
            console.plain_console().clear()  # it does nothing in a log file
        console.print_table([facts["kind"], str(args.path)], _rows(facts))
        if runs := facts.get("runs"):
            keys = ("state", "step", "tokens", "edit", "seconds_left")
            rows = ([name, *(_in_words(key, each) or "" for key in keys)] for name, each in runs.items())
            console.print_table(["run", *(_WORDING[key][0] for key in keys)], rows)


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, (label, _) in _WORDING.items():
        if words := _in_words(key, facts):
            yield label, words


def _in_words(key: str, facts: dict[str, Any]) -> str | None:
    if facts.get(key) is None:
        return None
    words = _WORDING[key][1](facts[key])
    return f"{words} of {facts['last_step']:,}" if key == "step" and facts.get("last_step") else words


def _parent(parent: dict[str, Any]) -> str:
    source = parent["source"] or "another run"
    step = f" at step {parent['step']:,}" if parent["step"] else ""
    return f"the weights of {source}{step}" if parent["weights_only"] else f"{source}{step}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


_WORDING: dict[str, tuple[str, Callable[[Any], str]]] = {
    "state": ("state", str),
    "step": ("step", "{:,}".format),
    "tokens": ("tokens", "{:,}".format),
    "loss": ("training loss", "{:.4f}".format),
    "edit": ("edit", lambda edit: str(Edit.from_dict(edit))),
    "ramp": ("ramp", lambda ramp: str(Ramp.from_dict(ramp))),
    "parent": ("parent", _parent),
    "family": ("family", str),
    "tokens_per_second": ("tokens a second", "{:,.0f}".format),
    "share_of_peak_flops": ("share of peak FLOPs", "{:.1%}".format),
    "last_save": ("last save", lambda save: f"step {save['step']:,}, {_duration(save['seconds_ago'])} ago"),
    "seconds_left": ("time left", _duration),
    "documents": ("documents", "{:,}".format),
    "shards": ("shards", "{:,}".format),
    "tokenizer_flags": ("tokenizer", shlex.join),
}
