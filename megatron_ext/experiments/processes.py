"""Run training commands side by side until their records say that they are done."""

import fcntl
import os
import shlex
import signal
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from ..checkpoints.locate import CHECKPOINTS, iteration_of, tracked_folder
from ..errors import DirgeoError, explaining
from ..run_record import RECORD, Ending, LaunchRecord, latest_step
from .folder import LOG, TENSORBOARD
from .planning import PlannedRun, no_step_left
from .reading import launches_of, read_run

MOST_ATTEMPTS = 3
"""How often a run is launched from the same checkpoint, if transient faults keep stopping it."""


class Observer(Protocol):
    def note(self, message: str) -> None: ...

    def step(self, folder: Path, step: int, last: int, loss: float) -> None: ...


class _Running(NamedTuple):
    process: subprocess.Popen[bytes]
    saved_step: int
    began: float
    ending: Callable[[], None]


def saved_step(folder: Path) -> int:
    latest = tracked_folder(folder / CHECKPOINTS)
    return iteration_of(latest) if latest else 0


def is_done(folder: Path) -> bool:
    """Return whether a run has trained, validated and saved its last step, or has been stopped by a NaN."""
    run = read_run(folder)
    if run.ending is Ending.DIVERGED or not run.is_finished:
        return run.ending is Ending.DIVERGED
    return run.ending is Ending.FINISHED or saved_step(folder) >= run.step


def failures(runs: Sequence[PlannedRun]) -> Iterator[str]:
    """Say why jobs that ran elsewhere have ended early, once for each cause."""
    names = defaultdict(list)
    for run in runs:
        last = (launches_of(run.folder) or [LaunchRecord(0)])[-1]
        is_idle = last.ending is Ending.FINISHED and not is_done(run.folder)
        if is_idle or last.ending in (Ending.FAILED, Ending.TRANSIENT_FAULT):
            names[_cause(last, 0) if is_idle else last.cause].append(run.folder.name)
    return (f"The last job of {', '.join(each)} failed. {cause}" for cause, each in names.items())


def run_commands(commands: Mapping[Path, list[str]], together: int, observer: Observer) -> None:
    """Run each folder's command until its run is done. A failure that cannot be retried stops all runs."""
    waiting, threads = list(commands), min(max((os.cpu_count() or 1) // together, 1), 4)
    running: dict[Path, _Running] = {}
    attempts: Counter[tuple[Path, int]] = Counter()
    with ExitStack() as everything:
        while waiting or running:
            while waiting and len(running) < together:
                folder, stack = waiting.pop(0), everything.enter_context(ExitStack())
                log, has_waited = stack.enter_context(_own_log(folder, observer))
                if has_waited and is_done(folder):
                    stack.close()
                    continue
                before, began = saved_step(folder), time.time()
                process = stack.enter_context(_started(commands[folder], log, threads))
                running[folder] = _Running(process, before, began, stack.close)
            time.sleep(0.25)
            for folder, each in list(running.items()):
                code = each.process.poll()
                records = folder / RECORD, folder / TENSORBOARD / RECORD
                for progress in filter(None, (latest_step(record, each.began) for record in records)):
                    observer.step(folder, *progress)
                if code is not None:
                    running.pop(folder).ending()
                    attempts[folder, each.saved_step] += 1
                    if _goes_on(folder, each, attempts[folder, each.saved_step], observer):
                        waiting.insert(0, folder)


def _goes_on(folder: Path, ended: _Running, attempt: int, observer: Observer) -> bool:
    """Return whether to launch the run again. If it has failed, raise an error with the cause."""
    launches = [launch for launch in launches_of(folder) if launch.time >= ended.began]
    launch = next((x for x in reversed(launches) if x.ending), LaunchRecord(0))
    if launch.ending is Ending.DIVERGED:
        observer.note(f"{folder.name} diverged, and the other runs go on. {launch.cause}")
    if is_done(folder):
        return False
    has_moved = saved_step(folder) > ended.saved_step
    if launch.ending is Ending.TRANSIENT_FAULT and (has_moved or attempt < MOST_ATTEMPTS):
        observer.note(f"{folder.name} is resumed after a transient fault. {launch.cause}")
        return True
    if launch.ending is Ending.STOPPED and has_moved:  # as under --exit-duration-in-mins
        return True
    cause = _cause(launch, ended.process.returncode)
    raise DirgeoError(f"Training {folder.name} failed. {cause}\nIts output is in {folder / LOG}.")


def _cause(launch: LaunchRecord, code: int) -> str:
    match launch.ending:
        case Ending.FAILED:
            return launch.cause
        case Ending.TRANSIENT_FAULT:
            return (
                f"{launch.cause} That happened {MOST_ATTEMPTS} times after the same checkpoint. Try other "
                "hardware."
            )
        case Ending.STOPPED:
            return (
                "The run stopped before it had saved anything new. "
                "Check --exit-interval and --exit-duration-in-mins."
            )
        case Ending.FINISHED if launch.last_step and launch.start >= launch.last_step:
            return no_step_left(launch.start, launch.last_step)
        case Ending.FINISHED:
            return "The run ended without training a step. Drop --skip-train."
    if code < 0 or code in (128 + signal.SIGKILL, 128 + signal.SIGTERM):
        number = -code if code < 0 else code - 128
        hint = ", as the kernel does when memory runs out" if number == signal.SIGKILL else ""
        return (
            f"The run was ended by signal {number} ({signal.strsignal(number)}){hint}. "
            "Run this command again to resume."
        )
    return (
        f"The launcher ended with status {code}, and no rank recorded why. Either a rank was killed, or the "
        "launcher never started one. Check --launcher, the memory and the disk."
    )


@contextmanager
def _own_log(folder: Path, observer: Observer) -> Iterator[tuple[IO[str], bool]]:
    """Yield the run's log, and whether an earlier launch was still running and had to be waited for.

    The launcher inherits the lock with its output, and so holds it even if this process is killed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG).open("a") as log:
        has_waited = False
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            observer.note(f"An earlier launch is still training {folder.name}. Waiting for it to end.")
            fcntl.flock(log, fcntl.LOCK_EX)
            has_waited = True
        except OSError:  # Lustre can be mounted without locks
            pass
        yield log, has_waited


@contextmanager
def _started(command: list[str], log: IO[str], threads: int) -> Iterator[subprocess.Popen[bytes]]:
    print(shlex.join(command), file=log, flush=True)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
    with explaining(f"Cannot start {command[0]}", "Check --launcher.", (OSError,)):
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
    try:
        yield process
    finally:
        # A launcher may pass no signal on to its ranks, so the whole group is stopped.
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if process.poll() is None:
                    os.killpg(process.pid, ending)
                    process.wait(10)
