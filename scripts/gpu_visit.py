"""Make the most of a short stay on a GPU: check results first, and then measure speed.

    python3 bundle/run.py -m scripts.gpu_visit --output FOLDER [PART ...]

Each part ends within ten minutes, and a step that fails does not stop the next. A part leaves two files:
PART.log, which is written as it runs, and PART.tar.gz, which holds its reports.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from megatron_ext.qualify.stages import STAGES

ROOT = Path(__file__).parents[1]
PART_SECONDS = 560
"""The rest of the ten minutes is for unpacking the bundle, and for ending a step."""
STOP_SECONDS = 10
SHOWN_CHARACTERS = 5000
STAND_IN = (sys.executable, "-m", "tests.support.on_te")
SHRUNK = "--shrunk --rounds 2"


class Step(NamedTuple):
    name: str
    command: str
    """What follows `python`. It may name its folder as {output}, and its time as {minutes}."""
    weight: float
    """Its share of what is left of the part's time."""
    on_gpu: str = ""
    in_rehearsal: str = ""
    """One of these two is added to the command."""
    needs_te: bool = False
    """A rehearsal runs it on the stand-in."""


def _qualify(name: str, flags: str, weight: float) -> Step:
    command = f"-m benchmarks.qualify {flags} --output {{output}} --minutes {{minutes}}"
    return Step(name, command, weight, "--require-gpu", "--python {stand_in}")  # for each stage's Python


def _step_goal(shape: str) -> Step:
    command = f"-m benchmarks.step_goals {shape} --output {{output}}"
    return Step(shape, command, 1, in_rehearsal=SHRUNK, needs_te=True)


_CORRECTNESS = " ".join(stage.name for stage in STAGES if not (stage.timed or stage.whole_job))
PARTS = {
    "results": (
        Step("libraries", "-m scripts.check_bundled_te", 1),
        _qualify("qualify", f"--stages {_CORRECTNESS}", 4),
    ),
    "tests": (Step("tests", "-m pytest -m gpu tests/gpu -v -rfEs --tb=short", 1, "-n auto", "-n 1"),),
    # Four ranks, because one kind of context parallelism needs them.
    "layouts": (_qualify("layouts", "--stages layouts --ranks 4", 1),),
    "step": (_step_goal("1.4B"), _step_goal("8B-layers")),
    "more-steps": (_step_goal("8B-layers-qk-norm"), _step_goal("1.4B-one-sequence")),
    "kernels-and-inference": (
        _qualify("kernels", "--stages kernels launches", 1),
        Step("transformers", "-m benchmarks.hf_export --output {output}", 2, in_rehearsal=SHRUNK),
    ),
}


def run_part(name: str, steps: Sequence[Step], folder: Path, seconds: float, rehearse: bool) -> Iterator[str]:
    """Yield a line on each step's end. The files of an earlier run of the part are kept."""
    deadline = time.monotonic() + seconds
    stems = (name if number == 1 else f"{name}-{number}" for number in count(1))
    log = next(path for stem in stems if not (path := folder / f"{stem}.log").exists())
    with tempfile.TemporaryDirectory(prefix="dirgeo-visit-") as reports:
        for index, step in enumerate(steps):
            started = time.monotonic()
            limit = (deadline - started) * step.weight / sum(later.weight for later in steps[index:])
            try:
                outcome = _run(_command(step, Path(reports, step.name), limit, rehearse), log, limit)
            finally:
                with tarfile.open(log.with_suffix(".tar.gz"), "w:gz") as archive:
                    archive.add(reports, log.stem)
            yield f"{name}: {step.name}: {outcome}, after {time.monotonic() - started:.0f} s"


def _command(step: Step, output: Path, seconds: float, rehearse: bool) -> list[str]:
    # A command that keeps its own time ends a little sooner, so that it can write its report.
    values = {"output": output, "minutes": f"{max(seconds - STOP_SECONDS, 1) / 60:.2f}"}
    words = f"{step.command} {step.in_rehearsal if rehearse else step.on_gpu}".split()
    python = STAND_IN if rehearse and step.needs_te else [sys.executable]
    return [*python, *(word.format(**values, stand_in=shlex.join(STAND_IN)) for word in words)]


def _run(command: list[str], log: Path, seconds: float) -> str:
    with log.open("a") as file:
        start = file.tell()
        print(f"\n$ {shlex.join(command)}", file=file, flush=True)
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=ROOT,
            env=environment,
            process_group=0,
        )
    try:
        outcome = f"FAILED with status {code}" if (code := process.wait(seconds)) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "CUT at its limit"
    finally:
        _stop(process)
    lines = log.read_bytes()[start:].decode(errors="replace").splitlines()
    print(
        "\n".join(" ".join(line.split()) for line in lines if line.strip(" ─"))[-SHOWN_CHARACTERS:],
        flush=True,
    )
    return outcome


def _stop(process: subprocess.Popen) -> None:
    """End what is left of a step, or it would hold the GPU during the next. Ctrl-C lets it report first."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(STOP_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(PARTS)}; default: all")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks/results/visit")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="with no GPU: on small shapes and the tests' stand-in, with ten times the time",
    )
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    options.output.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):  # handled, so that no step inherits an ignored Ctrl-C
        signal.signal(number, signal.default_int_handler)
    seconds, lines = PART_SECONDS * (10 if options.rehearse else 1), []
    for part in options.parts or PARTS:
        for line in run_part(part, PARTS[part], options.output, seconds, options.rehearse):
            lines.append(line)
            with (options.output / "summary.txt").open("a") as summary:
                print(line, file=summary)
    print("", *lines, sep="\n")
    sys.exit(any(": passed, after" not in line for line in lines))


if __name__ == "__main__":
    main()
