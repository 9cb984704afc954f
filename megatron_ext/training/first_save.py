"""Tell a job killed during its first save, which may start again, from one that lost its tracker."""

from pathlib import Path

import torch
from megatron.training import get_run_config
from megatron.training.callbacks import Callback, CallbackContext

from ..checkpoints.locate import saved_iterations, tracked_folder
from ..geometry.errors import DirgeoError

UNSAVED_MARKER = ".dirgeo-no-checkpoint-yet"


class FirstSaveMarker(Callback):
    """Keeps the marker in the --save folder until a save has finished."""

    def on_train_start(self, context: CallbackContext) -> None:
        if (root := self._root()) is None:
            return
        if tracked_folder(root) is not None:
            (root / UNSAVED_MARKER).unlink(missing_ok=True)
        elif not saved_iterations(root):
            (root / UNSAVED_MARKER).touch()

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        if (root := self._root()) is not None and tracked_folder(root) is not None:
            (root / UNSAVED_MARKER).unlink(missing_ok=True)

    def on_setup_start(self, context: CallbackContext) -> None:
        # A folder that cannot be made should stop the job now, not at its first save.
        if (root := self._root()) is not None:
            try:
                root.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise DirgeoError(
                    f"--save {root}: {error.strerror}. Choose a folder that can be written."
                ) from None

    @staticmethod
    def _root() -> Path | None:
        save = get_run_config().checkpoint.save
        return Path(save) if save and "://" not in save and torch.distributed.get_rank() == 0 else None
