"""Check a GPU or a whole job before a run spends money on it: results, speed, memory and parallel layouts.

Under srun or torchrun it checks the layouts on the job's ranks, and rank 0 writes the report.
Exit status: 0 passed, 1 a check failed, 3 something was not measured, 4 correct but a target was missed.
"""

import argparse
import math
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...errors import DirgeoError
from ...files import check_writable
from ...qualify.report import Report
from ...qualify.stages import LAYOUT_KINDS, LAYOUTS, MEETING, STAGES, Job, Stage, Status
from ...qualify.supervisor import Workers, run_stages
from ...training.cluster.scheduler import meeting_point, own_task
from ..shared import console

GPU_MINUTES, LAYOUT_MINUTES = 8, 20
REPORT_SECONDS = 5
"""The time that rank 0 gets to write its report, after the ranks have failed to connect."""
RESERVE = 0.02
"""The share of the time limit that is kept for starting Python and for ending the last stage."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags. argparse checks every value, so a mistake exits with 2, unlike a failed check."""
    names = [stage.name for stage in STAGES]
    parser.add_argument(
        "--stages", nargs="+", choices=names, metavar="STAGE", help=f"choose from: {', '.join(names)}"
    )
    parser.add_argument(
        "--ranks",
        type=_count,
        metavar="N",
        help="also check the parallel layouts, with N ranks on this machine. If there are fewer GPUs, the "
        "ranks share them",
    )
    parser.add_argument(
        "--layouts",
        nargs="+",
        choices=LAYOUT_KINDS,
        default=LAYOUT_KINDS,
        metavar="KIND",
        help=f"check only these layouts. Choose from: {', '.join(LAYOUT_KINDS)}",
    )
    parser.add_argument(
        "--minutes",
        type=_duration,
        help=f"the limit for the whole run; default: {GPU_MINUTES}, and {LAYOUT_MINUTES} for the layouts",
    )
    parser.add_argument(
        "--hang-seconds",
        type=_duration,
        default=180,
        metavar="SECONDS",
        help="a layout fails when its ranks make no progress for this long; default: 180",
    )
    parser.add_argument(
        "--jobs",
        type=_count,
        help="how many untimed stages, or ranks, run side by side; default: one for each CPU core",
    )
    parser.add_argument("--require-gpu", action="store_true", help="do not fall back on the CPU")
    parser.add_argument(
        "--python",
        type=_command,
        metavar="COMMAND",
        help="the command that runs each stage's script, such as 'compute-sanitizer python3'; default: this "
        "Python",
    )
    parser.add_argument(
        "--output",
        type=_folder,
        default="dirgeo-qualify",
        help="the folder for qualify.txt, qualify.json and qualify.log, which replace any earlier ones; "
        "default: dirgeo-qualify",
    )


def run(args: argparse.Namespace) -> None:
    started, jobs = time.monotonic(), args.jobs or len(os.sched_getaffinity(0))
    try:
        job = _job(args, jobs)
    except DirgeoError as error:
        console.note(f"dirgeo qualify: {error}")
        sys.exit(2)
    stages, left_out = _stages(args.stages, job)
    minutes = args.minutes or sum({LAYOUT_MINUTES if x.whole_job else GPU_MINUTES for x in stages})
    deadline = started + 60 * minutes * (1 - RESERVE)
    workers = Workers(args.python or [sys.executable], jobs, args.require_gpu, job)
    # A scheduler's signal ends the stages and leaves a report, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if job and job.rank:
        _serve_as_a_rank(job.rank, deadline, workers)
        return
    report = Report(args.output, [stage.name for stage in stages], console, left_out)
    with suppress(KeyboardInterrupt):
        run_stages(stages, report, deadline, workers)
    if args.json:
        console.print_json(report.as_json())
    else:
        report.print_table(brief=True)
    sys.stdout.flush()
    console.note(f"Wrote {report.table_path}, {report.json_path.name} and {report.log_path.name}.")
    if status := report.verdict.exit_status:
        sys.exit(status)


def _job(args: argparse.Namespace, processes: int) -> Job | None:
    """The ranks for the layouts, or None if that stage does not run."""
    task = own_task()
    if args.stages and LAYOUTS.name not in args.stages:
        if args.ranks:
            raise DirgeoError(f"--ranks is only for the stage {LAYOUTS.name}. Add that stage to --stages.")
        return None
    if task and task.world_size > 1:
        if args.ranks not in (None, task.world_size):
            raise DirgeoError(f"The launcher has started {task.world_size} ranks already. Drop --ranks.")
        if set(args.stages or ()) - {LAYOUTS.name}:
            raise DirgeoError(
                f"A job of {task.world_size} ranks can run only the stage {LAYOUTS.name}. Drop --stages, "
                "and run the other stages in a job with a single rank."
            )
        meeting_point()  # before any rank waits for the others
        return Job(
            task.world_size, args.hang_seconds, args.layouts, rank=task.rank, local_rank=task.local_rank
        )
    if args.ranks == 1 or (not args.ranks and (args.stages or args.layouts != LAYOUT_KINDS)):
        raise DirgeoError(f"The stage {LAYOUTS.name} needs several ranks. Pass --ranks 2, or more.")
    return Job(args.ranks, args.hang_seconds, args.layouts, processes) if args.ranks else None


def _stages(names: list[str] | None, job: Job | None) -> tuple[list[Stage], list[str]]:
    """The stages to run, and the names of those that could have run too."""
    if job and job.rank is not None:
        return [LAYOUTS], [stage.name for stage in STAGES if stage != LAYOUTS]
    possible = [stage for stage in STAGES if job or not stage.whole_job]
    chosen = [stage for stage in possible if not names or stage.name in names]
    return chosen, [stage.name for stage in possible if stage not in chosen]


def _serve_as_a_rank(rank: int, deadline: float, workers: Workers) -> None:
    """Run the layouts on a rank other than 0, and fail only if this rank could not join the others.

    When a rank fails, the launcher may stop rank 0 before rank 0 has written the report.
    """
    with tempfile.TemporaryDirectory(prefix="dirgeo-qualify-") as folder:
        report = Report(Path(folder), [LAYOUTS.name], _Silence())
        with suppress(KeyboardInterrupt):
            run_stages([LAYOUTS], report, deadline, workers)
    if (meeting := report.result(LAYOUTS.name, MEETING)).status != Status.PASSED:
        console.note(f"dirgeo qualify: rank {rank} on {socket.gethostname()}: {meeting.detail}")
        time.sleep(REPORT_SECONDS)
        sys.exit(report.verdict.exit_status)


class _Silence:
    def note(self, message: str) -> None: ...

    def print_table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None: ...


def _duration(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _command(text: str) -> list[str]:
    with suppress(ValueError):  # a quote that is not closed
        if (words := shlex.split(text)) and shutil.which(words[0]):
            return words
    raise argparse.ArgumentTypeError(f"the command {text!r} was not found")


def _folder(text: str) -> Path:
    try:
        check_writable(Path(text, "qualify.json"))
    except DirgeoError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)
