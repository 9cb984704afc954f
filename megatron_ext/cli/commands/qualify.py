"""Check one GPU before a run spends money on it: results, gradients, speed, memory and a short training.

Exit status: 0 passed, 1 a check failed, 3 something was not measured, 4 correct but a target was missed.
"""

import argparse
import math
import os
import shlex
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from ...errors import DirgeoError
from ...files import check_writable
from ...qualify.report import Report
from ...qualify.stages import STAGES
from ...qualify.supervisor import Workers, run_stages
from ..shared import console

RESERVE = 0.02
"""The share of the time limit that is kept for starting Python and for ending the last stage."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """argparse checks every value, so that a mistake exits with 2 and cannot be taken for a failed check."""
    names = [stage.name for stage in STAGES]
    parser.add_argument(
        "--stages", nargs="+", choices=names, default=names, metavar="STAGE", help=f"of: {', '.join(names)}"
    )
    parser.add_argument("--minutes", type=_minutes, default=8, help="the limit for the whole run; default: 8")
    parser.add_argument(
        "--jobs", type=_jobs, help="how many untimed stages run side by side; default: one for each CPU core"
    )
    parser.add_argument("--require-gpu", action="store_true", help="do not fall back on the CPU")
    parser.add_argument(
        "--python",
        type=_command,
        metavar="COMMAND",
        help="what runs each stage's script, such as 'compute-sanitizer python3'; default: this Python",
    )
    parser.add_argument(
        "--output",
        type=_folder,
        default="dirgeo-qualify",
        help="the folder for qualify.txt, qualify.json and qualify.log, which replace the last run's; "
        "default: dirgeo-qualify",
    )


def run(args: argparse.Namespace) -> None:
    deadline = time.monotonic() + 60 * args.minutes * (1 - RESERVE)
    stages = [stage for stage in STAGES if stage.name in args.stages]
    left_out = [stage.name for stage in STAGES if stage not in stages]
    report = Report(args.output, [stage.name for stage in stages], console, left_out)
    jobs = args.jobs or len(os.sched_getaffinity(0))
    # A scheduler's signal ends the stages and leaves a report, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run_stages(stages, report, deadline, Workers(args.python or [sys.executable], jobs, args.require_gpu))
    if args.json:
        console.print_json(report.as_json())
    else:
        report.print_table(brief=True)
    sys.stdout.flush()
    console.note(f"Wrote {report.table_path}, {report.json_path.name} and {report.log_path.name}.")
    if status := report.verdict.exit_status:
        sys.exit(status)


def _minutes(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")


def _jobs(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _command(text: str) -> list[str]:
    with suppress(ValueError):  # a quote that is not closed
        if (words := shlex.split(text)) and shutil.which(words[0]):
            return words
    raise argparse.ArgumentTypeError(f"{text!r} is not a command here")


def _folder(text: str) -> Path:
    try:
        check_writable(Path(text, "qualify.json"))
    except DirgeoError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)
