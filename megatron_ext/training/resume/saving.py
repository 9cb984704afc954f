"""Lock the run's folders during a launch, and save so that a kill always leaves a complete checkpoint."""

import secrets
import shutil
import signal
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from ... import log
from ...checkpoints.locate import (
    NON_PERSISTENT,
    SAVED_AGAIN,
    TEXT_TRACKER,
    TRAIN_STATE,
    iteration_folder,
    iteration_of,
    saved_iterations,
    tracked_folder,
)
from ...checkpoints.metadata import check_shards
from ...checkpoints.owner import Owner
from ...compat.fixes.checkpoint_hooks import around_saving
from ...errors import DirgeoError, explaining
from ...files import staged
from ..cluster.agreement import on_first_rank
from .lock import FolderLock
from .save_folder import (
    UNSAVED_MARKER,
    folders_written,
    latest_checkpoint,
    separate_recent_folder,
)
from .start import Start

SUPERSEDED = "superseded"
"""The folder to which a complete checkpoint is moved when the run repeats its steps."""


class SafeSaving:
    """Locks the folders and protects each save, for a launch that writes checkpoints."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.root = args, Path(args.save)
        self.recent = separate_recent_folder(args) or self.root / NON_PERSISTENT
        self.locks: list[FolderLock] = []
        self.saved: set[Path] = set()
        """The checkpoints that this launch has begun from or has saved."""
        self.last_step_before = -1
        self.has_cleared = self.is_stopping = False
        self.unfinished_saves = 0
        around_saving(self._save)

    def claim(self, start: Start | None) -> str:
        """Lock the folders, and return the id of their run. Every rank must call it."""
        own = start.folder if start and (start.is_own or self._holds(start.folder)) else None
        self.saved = {own.resolve()} if own else set()
        self.last_step_before, self.has_cleared = iteration_of(own) if own else -1, False
        with explaining(f"--save {self.root}", "Choose a folder that can be written.", (OSError,)):
            self.locks = self.locks or [FolderLock(x, self.args.rank) for x in folders_written(self.args)]
            return on_first_rank(
                lambda: self._claim(own, start.history.run if start and start.is_own else None)
            )

    def release(self) -> None:
        while self.locks:
            self.locks.pop().release()

    def watch_exit_signal(self) -> None:
        """After the exit signal, make a restart wait until this launch has finished its step and saved."""
        if not (
            self.args.exit_signal_handler and callable(handler := signal.getsignal(self.args.exit_signal))
        ):
            return

        def noted(number: int, frame: FrameType | None) -> None:
            self.is_stopping = True
            self._count_saves(0)
            handler(number, frame)

        signal.signal(self.args.exit_signal, noted)

    def _holds(self, folder: Path) -> bool:
        return folder.parent.resolve() == self.root.resolve()

    def _claim(self, planned: Path | None, run: str | None) -> str:
        for lock in self.locks:
            lock.claim()
        if (latest := latest_checkpoint(self.root, self.args)) and latest.resolve() not in self.saved:
            raise DirgeoError(
                f"This launch expected to start from {planned or 'an empty --save'}, but another launch has "
                f"since saved {latest}. Give each run its own --save, or launch again to continue from that "
                "checkpoint."
            )
        # A run that was stopped before its first save keeps its id, which its node-local checkpoints have.
        owner, outside = Owner.of(self.root), separate_recent_folder(self.args)
        run = run or (owner.run if owner else secrets.token_hex(8))
        recent = str(outside.resolve()) if outside else owner.non_persistent if owner else None
        Owner(run, recent).write(self.root)
        self._mend_text_tracker()
        return run

    def _mend_text_tracker(self) -> None:
        """Update the text tracker, which job scripts read.

        Megatron writes two trackers, and a kill between the two writes leaves the text tracker out of date.
        """
        tracker, kept = self.root / TEXT_TRACKER, tracked_folder(self.root)
        if (
            kept
            and (step := iteration_of(kept))
            and not (tracker.exists() and tracker.read_text().strip() == str(step))
        ):
            with staged(tracker, overwrite=True) as draft:
                draft.write_text(str(step))

    def _save(self, save: Callable[..., None], iteration: int, *arguments: Any, **options: Any) -> None:
        is_recent = options.get("non_persistent_ckpt")
        if is_recent and self.args.non_persistent_ckpt_type == "local":
            return save(iteration, *arguments, **options)
        target = iteration_folder(self.recent if is_recent else self.root, iteration)
        # Megatron saves a step twice on a NaN and at a change of the batch size, and would write in place.
        is_again = target.resolve() in self.saved
        if is_again:
            options["save"] = str(self.root / SAVED_AGAIN)
        self._count_saves(1)
        with explaining(f"Cannot save {target}", "The last checkpoint is safe.", (OSError,)):
            on_first_rank(lambda: self._make_room(target, is_again))
        self.saved.add(target.resolve())
        then = options.get("on_saved")

        def on_saved() -> None:
            if self.args.rank == 0:
                self._finish(target, is_again)
            self._count_saves(-1)
            if then:
                then()

        return save(iteration, *arguments, **options | {"on_saved": on_saved})

    def _count_saves(self, change: int) -> None:
        self.unfinished_saves += change
        for lock in self.locks:
            lock.mark_saving(self.unfinished_saves > 0 or self.is_stopping)

    def _make_room(self, target: Path, is_again: bool) -> None:
        self._refuse_other_launch()
        if not self.has_cleared:
            # Checkpoints after the start are from a launch that was killed, or that the user has rolled back.
            for home in {self.root, self.recent}:
                for step in saved_iterations(home):
                    if step > self.last_step_before:
                        _set_aside(iteration_folder(home, step))
            self.has_cleared = True
        if is_again:
            if not target.exists():  # a kill came between the two renames of `_finish`
                (self.root / SAVED_AGAIN / target.name).rename(target)
            shutil.rmtree(self.root / SAVED_AGAIN, ignore_errors=True)
        elif target.exists():
            _set_aside(target)
        if not saved_iterations(self.root):
            (self.root / UNSAVED_MARKER).touch()

    def _refuse_other_launch(self) -> None:
        """Stop if another launch has saved first. Some file systems have no locks, or none between nodes."""
        latest = None
        with suppress(DirgeoError):
            latest = latest_checkpoint(self.root, self.args)
        if latest and latest.resolve() not in self.saved and iteration_of(latest) > self.last_step_before:
            raise DirgeoError(
                f"Another launch has saved {latest} while this launch was training. This launch stops to "
                "avoid overwriting that checkpoint. Give each run its own --save."
            )

    def _finish(self, target: Path, is_again: bool) -> None:
        if is_again:
            scratch = self.root / SAVED_AGAIN
            target.rename(scratch / "replaced")
            (scratch / target.name).rename(target)
            shutil.rmtree(scratch)
        if target.parent == self.root:
            (self.root / UNSAVED_MARKER).unlink(missing_ok=True)


def _set_aside(folder: Path) -> None:
    """Delete what a killed save has left, and keep anything that was ever a complete checkpoint."""
    if not (folder.is_symlink() or (folder / TRAIN_STATE).exists()):
        try:
            check_shards(folder)
        except DirgeoError:
            shutil.rmtree(folder)
            return
    (home := folder.parent / SUPERSEDED / secrets.token_hex(4)).mkdir(parents=True)
    folder.rename(home / folder.name)
    log.info(
        f"the run is repeating steps that were already saved in {folder}, so that checkpoint has moved to "
        f"{home}"
    )
