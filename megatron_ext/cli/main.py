"""Parse the command line, run one subcommand, and turn a user's mistake into a short message.

A subcommand is a module with a docstring, `add_arguments(parser)` and `run(args)`. It imports torch and
the other heavy libraries inside `run`, so that `dirgeo --help` answers at once.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..geometry.errors import DirgeoError

# Command name -> module in this package.
COMMANDS: dict[str, str] = {
    "preprocess": "preprocess",
    "export": "export",
    "import": "import_",
    "eval": "eval",
    "edit": "edit",
    "sweep": "sweep",
    "profile": "profile",
    "compression": "compression",
    "compare": "compare",
    "demo": "demo",
    "doctor": "doctor",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dirgeo", description="Tools around pretraining with parallel removal."
    )
    parser.add_argument("--version", action="version", version=f"dirgeo {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module_name in COMMANDS.items():
        module = importlib.import_module(f".{module_name}", __package__)
        description = module.__doc__ or ""
        command = subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON, not as a table")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    # Unwinding removes half-written output and stops child processes. Under nohup, SIGHUP stays ignored.
    previous = {
        number: signal.signal(number, lambda received, _: sys.exit(128 + received))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        args.run(args)
    except (DirgeoError, OSError) as error:
        print(f"dirgeo {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"dirgeo {args.command}: interrupted", file=sys.stderr)
        return 130
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 0
