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

from megatron_ext import DirgeoError
from megatron_ext.cli.shared import console
from megatron_ext.files import check_writable

from .report import Report
from .stages import STAGES
from .supervisor import Settings, run_stages

RESERVE = 0.02
"""The share of the time limit that is kept for starting Python and for ending the last stage."""


def main() -> None:
    started = time.monotonic()
    options = _parse_arguments()
    stages = [stage for stage in STAGES if stage.name in options.stages]
    left_out = [stage.name for stage in STAGES if stage not in stages]
    report = Report(options.output, [stage.name for stage in stages], left_out)
    deadline = started + 60 * options.minutes * (1 - RESERVE)
    # A scheduler's signal ends the stages and leaves a report, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run_stages(stages, report, deadline, Settings(options.python, options.jobs, options.require_gpu))
    if options.json:
        console.print_json(report.as_json())
    else:
        report.print_table(brief=True)
    sys.stdout.flush()
    console.note(f"Wrote {report.table_path}, {report.json_path.name} and {report.log_path.name}.")
    sys.exit(report.verdict.exit_status)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qualify", description=__doc__)
    names = [stage.name for stage in STAGES]
    parser.add_argument(
        "--stages", nargs="+", choices=names, default=names, metavar="STAGE", help=f"of: {', '.join(names)}"
    )
    parser.add_argument("--minutes", type=float, default=8, help="the limit for the whole run; default: 8")
    parser.add_argument(
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        help="how many untimed stages run side by side; default: one for each CPU core",
    )
    parser.add_argument("--require-gpu", action="store_true", help="do not fall back on the CPU")
    parser.add_argument(
        "--python",
        type=shlex.split,
        default=[sys.executable],
        metavar="COMMAND",
        help="what runs each stage's script, such as 'compute-sanitizer python3'; default: this Python",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parents[1] / "results",
        help="the folder for qualify.txt, qualify.json and qualify.log, which replace the last run's",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    options = parser.parse_args()
    if not (0 < options.minutes < math.inf and options.jobs > 0):
        parser.error("--minutes and --jobs must be positive.")
    if not (options.python and shutil.which(options.python[0])):
        parser.error(f"--python {shlex.join(options.python)!r} is not a command here.")
    try:
        check_writable(options.output / "qualify.json")
    except DirgeoError as error:
        parser.error(str(error))
    return options


if __name__ == "__main__":
    main()
