"""Run training commands side by side, with their output in log files, and read how far a run has come."""

import fcntl
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..analysis.comparison.runs import CHECKPOINTS, STOPPED_BY_NAN, TENSORBOARD
from ..analysis.curves import VALIDATION_LOSS, read_log
from ..checkpoints.locate import iteration_of, tracked_folder
from ..errors import DirgeoError, explaining

LOG = "train.log"
_TAIL_BYTES = 50_000

type OnStep = Callable[[Path, int, int, float], None]
"""Is given a run's folder, its step, its last step and its training loss."""


def saved_step(folder: Path) -> int:
    latest = tracked_folder(folder / CHECKPOINTS)
    return iteration_of(latest) if latest else 0


def is_finished(folder: Path) -> bool:
    """Tell whether the run has saved and validated its last step, or has been stopped by a NaN."""
    log = folder / LOG
    if log.exists() and re.search("found (NaN|Inf)|Unexpected result (nan|inf)", _tail(log)):
        (folder / STOPPED_BY_NAN).touch()
    if (folder / STOPPED_BY_NAN).exists():
        return True
    if not (step := saved_step(folder)):
        return False
    curves, launches = read_log(folder / TENSORBOARD, rb"lm loss(?:\x15| validation)")
    if not launches or step < int(launches[-1].arguments["train_iters"]):
        return False
    return all(
        step in curve
        for tag, curve in curves.items()
        if tag.startswith(VALIDATION_LOSS) and " vs " not in tag
    )


def run_commands(commands: Mapping[Path, list[str]], together: int, on_step: OnStep) -> None:
    """Run each folder's command until its run is finished. `on_step` is called about once a second."""
    waiting, threads = list(commands), max((os.cpu_count() or 1) // together, 1)
    running: dict[Path, tuple[subprocess.Popen[bytes], int]] = {}
    with ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < together:
                folder = waiting.pop(0)
                process = stack.enter_context(_started(folder, commands[folder], min(threads, 4)))
                running[folder] = process, saved_step(folder)
            time.sleep(0.5)
            for folder, (process, before) in list(running.items()):
                code = process.poll()
                if found := re.findall(r"iteration +(\d+)/ *(\d+).*lm loss: (\S+)", _tail(folder / LOG)):
                    on_step(folder, int(found[-1][0]), int(found[-1][1]), float(found[-1][2]))
                if code is None:
                    continue
                del running[folder]
                if is_finished(folder):
                    continue
                if code or saved_step(folder) == before:
                    raise _failure(folder)
                waiting.insert(0, folder)  # it stopped on purpose, as under --exit-duration-in-mins


def _tail(path: Path) -> str:
    with path.open("rb") as log:
        log.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return log.read().decode(errors="replace")


def _failure(folder: Path) -> DirgeoError:
    causes = re.findall(
        r"^(?:\[rank\d+\]: )?(dirgeo: .*|\S*Error: .*|.*: error: .*)", _tail(folder / LOG), re.MULTILINE
    )
    cause = "".join(f"\n{line}" for line in causes if "ChildFailedError" not in line).rpartition("\n")[2]
    return DirgeoError(f"Training {folder.name} failed. See {folder / LOG}\n{cause}".rstrip())


@contextmanager
def _started(folder: Path, command: list[str], threads: int) -> Iterator[subprocess.Popen[bytes]]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG).open("a") as log:
        # The launcher inherits this lock with its output, and so holds it even if this process is killed.
        fcntl.flock(log, fcntl.LOCK_EX)
        print(shlex.join(command), file=log, flush=True)
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        with explaining(f"Cannot start {command[0]}", "Check --launcher.", (OSError,)):
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment, start_new_session=True
            )
    try:
        yield process
    finally:
        # A launcher may pass no signal on to its ranks, so the whole group is stopped.
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if process.poll() is None:
                    os.killpg(process.pid, ending)
                    process.wait(10)
