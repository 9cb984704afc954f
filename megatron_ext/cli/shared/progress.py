"""Show progress on standard error: bars on a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from . import console

SECONDS_BETWEEN_LINES = 30


class ProgressDisplay:
    """A context manager that shows progress. Each finished task prints a line, also on a terminal."""

    def __init__(self) -> None:
        screen = console.plain_console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self._bars = Progress(
            *columns, console=screen, transient=True, redirect_stdout=False, disable=not screen.is_terminal
        )
        self._tasks: dict[object, TaskID] = {}
        self._milestones: dict[object, int] = {}
        self._finished: set[object] = set()
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bars.stop()

    def show(self, task: object, text: str, done: float | None, milestone: int | None = None) -> None:
        """Update `task`. A log gets `text` when `milestone` changes, or by default at regular intervals."""
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(text, total=None)
        total = None if done is None else 1
        self._bars.update(self._tasks[task], description=text, completed=done, total=total, visible=done != 1)
        if milestone is None:
            milestone = int(time.monotonic() - self._started) // SECONDS_BETWEEN_LINES
            self._milestones.setdefault(task, milestone)
        is_due = self._bars.disable and milestone != self._milestones.get(task, 0)
        if is_due or (done == 1 and task not in self._finished):
            console.note(text)
        self._milestones[task] = milestone
        self._finished |= {task} if done == 1 else set()

    def note(self, message: str) -> None:
        console.note(message)

    def step(self, folder: Path, step: int, last: int, loss: float) -> None:
        """Show how far the run in `folder` has trained."""
        self.show(folder, f"{folder.name}: step {step}, loss {loss:.2f}", step / last, 4 * step // last)

    def stage(self, name: str, done: float) -> None:
        self.show(name, f"{name}: {done:.0%}", done)

    def track[Item](self, name: str, items: Sequence[Item]) -> Iterator[Item]:
        for count, item in enumerate(items):
            self.stage(name, count / len(items))
            yield item
        self.stage(name, 1)
