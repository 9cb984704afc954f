"""Parse the command line, run one subcommand, and turn a user's mistake into a short message.

A subcommand is a module with a docstring, `add_arguments(parser)` and `run(args)`. It imports torch and
the other heavy libraries inside `run`, so that `dirgeo --help` answers at once.
"""

import argparse
import difflib
import importlib
import keyword
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..config_file import Entry, naming_places
from ..errors import DirgeoError, debug_traceback
from ..files import CANNOT_WRITE
from ..redaction import redacted

# Each command is a module in `commands`. If its name is a Python keyword, the module's name ends in "_".
COMMANDS = (
    *("preprocess", "ab", "info", "export", "import", "eval", "edit", "refresh", "card"),
    *("sweep", "profile", "compression", "compare", "demo", "doctor", "qualify"),
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dirgeo", description="Tools around pretraining with parallel removal."
    )
    parser.add_argument("--version", action="version", version=f"dirgeo {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f".commands.{name}{'_' * keyword.iskeyword(name)}", __package__)
        about = module.__doc__ or ""
        # `ab` allows no abbreviations, so that Megatron's --seed is not read as --seeds.
        command = subparsers.add_parser(
            name, help=about.partition("\n")[0], description=about, allow_abbrev=name != "ab"
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON, not as a table")
        command.set_defaults(run=module.run, options=command._option_string_actions)
        if name == "ab":
            about = "YAML files whose keys are these options, `arms`, `sizes` and Megatron's flags"
            command.add_argument("--config", nargs="+", metavar="FILE", help=about)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `dirgeo` command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    entries: list[Entry] = []
    if words[:1] == ["ab"]:
        from .commands import ab
        from .shared.ab_config import expand_ab_command

        try:
            words[1:], entries = expand_ab_command(ab.add_arguments, words[1:])
        except DirgeoError as error:
            print(f"dirgeo ab: {redacted(str(error))}", file=sys.stderr)
            return 1
    args = _parse(words)
    # Unwinding removes half-written output and stops child processes. Under nohup, SIGHUP stays ignored.
    previous = {
        number: signal.signal(number, lambda received, _: sys.exit(128 + received))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        with naming_places(entries):
            args.run(args)
    except (DirgeoError, OSError) as error:
        print(f"{debug_traceback(error)}dirgeo {args.command}: {redacted(_in_words(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"dirgeo {args.command}: interrupted", file=sys.stderr)
        return 130
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 0


def _parse(words: list[str]) -> argparse.Namespace:
    """Parse the words, or exit with a message that names the unknown ones."""
    # Megatron's flags are set aside, because after one unknown option argparse would report them all.
    end = words.index("--") if words[:1] == ["ab"] and "--" in words else len(words)
    parser = build_parser()
    args, unknown = parser.parse_known_args(words[:end])
    options, hints = vars(args).pop("options"), ["See --help."]
    if args.command == "ab":
        unknown, args.flags = unknown + args.flags, words[end + 1 :]
        hints = ["Megatron's flags go last, after a -- separator."]
    if flags := [word for word in unknown if word.startswith("-")] or unknown:
        similar = difflib.get_close_matches(flags[0].partition("=")[0], options, n=1, cutoff=0.8)
        hint = " ".join([*(f"Use {flag} if you meant that." for flag in similar), *hints])
        parser.exit(2, f"dirgeo {args.command}: unrecognized arguments: {' '.join(flags)}. {hint}\n")
    return args


def _in_words(error: Exception) -> str:
    if not (isinstance(error, OSError) and error.strerror and error.filename):
        return str(error)
    remedy = " Choose another place, or ask for access to this one." if error.errno in CANNOT_WRITE else ""
    return f"Cannot use {error.filename}: {error.strerror.lower()}.{remedy}"
