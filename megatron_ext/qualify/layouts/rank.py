"""Run one rank of the launch script in a child process, and report how far it got and why it stopped."""

import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from multiprocessing.context import ForkContext, ForkServerContext
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import summarize

LOG_CHARACTERS = 6000
LIBRARY = re.compile(r"/(megatron|megatron_ext|deepspeed|transformer_engine)/(?!qualify/|.*site-packages)")
FRAME = re.compile(r'File "(?P<path>.+)", line (?P<line>\d+) in (?P<function>.+)')


class RankEnding(NamedTuple):
    """How a rank ended. One that was stopped has a `place` and no `fault`."""

    phase: str
    time: float
    fault: str | None = None
    place: str | None = None
    log: str = ""


class Rank:
    def __init__(
        self, starter: ForkContext | ForkServerContext, flags: list[str], environment: dict, folder: Path
    ) -> None:
        folder.mkdir(parents=True)
        self.folder = folder
        self.process = starter.Process(target=_train, args=(flags, environment, folder))
        self.process.start()

    @property
    def phase(self) -> str:
        return (self._read("phases").splitlines() or ["while starting"])[-1]

    def ending(self) -> RankEnding | None:
        """Return how the rank ended, or None while it runs."""
        if (code := self.process.exitcode) is None:
            return None
        if code == 0:
            return RankEnding(self.phase, time.time())
        # A rank that had no chance to say why it ended counts as the first: the others only noticed it.
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return self._own_fault() or RankEnding(self.phase, 0, how, log=self._log())

    def ask_for_stack(self) -> None:
        if self.process.is_alive() and self.process.pid:
            os.kill(self.process.pid, signal.SIGUSR1)

    def stop(self) -> RankEnding:
        self.process.kill()
        self.process.join(3)  # a process can be stuck inside the GPU's driver
        stack = self._read("stack")
        return self._own_fault() or RankEnding(
            self.phase, time.time(), None, _place(stack), self._log() + stack
        )

    def _own_fault(self) -> RankEnding | None:
        if not (fault := self._read("fault")):
            return None
        return RankEnding(self.phase, (self.folder / "fault").stat().st_mtime, fault, log=self._log())

    def _log(self) -> str:
        return self._read("log")[-LOG_CHARACTERS:]

    def _read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""


def _place(stack: str) -> str:
    """Return the innermost call outside torch, in any thread. On a GPU, backward runs in its own thread."""
    frames = [frame for frame in FRAME.finditer(stack) if LIBRARY.search(frame["path"])]
    return f"{frames[0]['function']} ({Path(frames[0]['path']).name}:{frames[0]['line']})" if frames else "?"


def _train(flags: list[str], environment: dict[str, str], folder: Path) -> None:
    os.environ.clear()
    os.environ.update(environment)
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, (folder / "stack").open("w"))
    threading.Thread(target=_end_with_the_stage, daemon=True).start()
    try:
        _launch(flags, folder / "phases")
    except BaseException as error:
        if not isinstance(error, SystemExit):
            (folder / "fault").write_text(f"{type(error).__name__}: {summarize(error)}")
        elif isinstance(error.code, str):
            (folder / "fault").write_text(summarize(error).removeprefix("dirgeo: "))
        raise


def _end_with_the_stage() -> None:
    """End this rank when the stage's process ends. Otherwise a hung rank would keep holding its GPU."""
    if stage := multiprocessing.parent_process():
        stage.join()
        os._exit(1)


def _launch(flags: list[str], phases: Path) -> None:
    from ...training import main

    sys.argv[1:] = flags
    try:
        main([_Progress(phases)])
    finally:
        if (training := sys.modules.get("megatron.training")) and (
            writer := training.get_tensorboard_writer()
        ):
            writer.close()  # a forked process runs no exit handlers


class _Progress:
    """A Megatron callback that records the rank's phase.

    It has no base class, because the launch must be the first to import Megatron.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.steps = path, 0

    def on_setup_start(self, context: Any) -> None:
        self._reach("while building and loading the model")

    def on_train_step_start(self, context: Any) -> None:
        self.steps += 1
        self._reach(f"in its step {self.steps}")

    def on_train_step_end(self, context: Any) -> None:
        self._reach(f"while logging or saving after its step {self.steps}")

    def on_train_end(self, context: Any) -> None:
        self._reach("while shutting down")

    def _reach(self, phase: str) -> None:
        with self.path.open("a") as phases:
            print(phase, file=phases)
