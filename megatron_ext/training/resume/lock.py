"""Let one launch at a time hold a folder of checkpoints.

The locks are POSIX locks on bytes of one file. The kernel frees them when a process ends for any reason,
and a data loader's workers do not inherit them. The launch locks byte 0. Rank N locks byte 1 + N while it
saves, so that a restart waits for a rank that has outlived its launcher.
"""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ... import log
from ...errors import DirgeoError

LOCK_FILE = ".dirgeo-lock"
SECONDS_TO_EXIT = 5.0
"""How long a launch that has saved may take to release its folder."""
_LAUNCH, _FIRST_RANK, _TO_THE_END = 0, 1, 0
_TAKEN = (errno.EACCES, errno.EAGAIN)


class FolderLock:
    def __init__(self, folder: Path, rank: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.byte = folder, _FIRST_RANK + rank
        self.file = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)

    def claim(self) -> None:
        if not _is_free(self.file, os.F_TLOCK, _LAUNCH, 1):
            raise _in_use(self.folder)

    def mark_saving(self, is_saving: bool) -> None:
        _is_free(self.file, os.F_TLOCK if is_saving else os.F_ULOCK, self.byte, 1)

    def release(self) -> None:
        os.close(self.file)


def wait_for_folder(folder: Path, seconds: float) -> None:
    """Wait for a launch that is saving or stopping, and refuse the folder if that launch keeps training."""
    with (
        suppress(FileNotFoundError, NotADirectoryError, PermissionError),
        (folder / LOCK_FILE).open("rb") as file,
    ):

        def is_free(first_byte: int) -> bool:
            return _is_free(file.fileno(), os.F_TEST, first_byte, _TO_THE_END)

        # The second round is for a launch that was told to stop, and was still in a step during the first.
        for _ in range(2):
            if not is_free(_FIRST_RANK):
                log.info(f"waiting for another launch to finish saving to {folder}")
            if not _comes_true(lambda: is_free(_FIRST_RANK), seconds):
                break
            if _comes_true(lambda: is_free(_LAUNCH), SECONDS_TO_EXIT):
                return
        raise _in_use(folder)


def _is_free(file: int, command: int, byte: int, length: int) -> bool:
    """Carry out a command of `lockf`. On a file system without locks, every byte counts as free."""
    os.lseek(file, byte, os.SEEK_SET)
    try:
        os.lockf(file, command, length)
    except OSError as error:
        return error.errno not in _TAKEN
    return True


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_true


def _in_use(folder: Path) -> DirgeoError:
    return DirgeoError(
        f"Another launch is running in {folder}, and the two would overwrite each other's checkpoints. Stop "
        "that launch, wait for it, or choose another --save."
    )
