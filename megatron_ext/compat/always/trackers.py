"""Replace Megatron's two tracker files by rename at the end of a save.

Megatron rewrites them in place. A kill or a full disk at that moment leaves them empty, and then no
checkpoint in the folder resumes.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from megatron.core.msc_utils import MultiStorageClientFeature
from megatron.training import checkpointing

from ...checkpoints.locate import STATE_TRACKER, TEXT_TRACKER
from ..patching import patch


def install() -> None:
    storage = checkpointing.maybe_msc

    def open_file(path: str, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode == "w" and _is_local_tracker(path):
            return _replacing(Path(path), mode)
        return storage.open(path, mode, *args, **kwargs)

    def copy(source: str, target: str) -> Any:
        if not _is_local_tracker(target):
            return shutil.copy(source, target)
        with _replacing(Path(target), "wb") as file:
            file.write(Path(source).read_bytes())
        return target

    patch(
        checkpointing, maybe_msc=_Overriding(storage, open=open_file), shutil=_Overriding(shutil, copy=copy)
    )


def _is_local_tracker(path: str) -> bool:
    return Path(path).name in (TEXT_TRACKER, STATE_TRACKER) and not MultiStorageClientFeature.is_enabled()


@contextmanager
def _replacing(path: Path, mode: str) -> Iterator[IO[Any]]:
    draft = path.with_name(f".{path.name}.partial")
    with draft.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class _Overriding:
    """A module as one importer sees it, with some names replaced."""

    def __init__(self, module: object, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
