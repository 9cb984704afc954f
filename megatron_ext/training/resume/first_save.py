"""Mark a folder that has no finished save, so that a job killed in its first save can start again."""

from pathlib import Path

import torch
from megatron.training import get_run_config
from megatron.training.callbacks import Callback, CallbackContext

from ...checkpoints.locate import saved_iterations, tracked_folder
from ...errors import explaining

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
            with explaining(f"--save {root}", "Choose a folder that can be written.", (OSError,)):
                root.mkdir(parents=True, exist_ok=True)

    @staticmethod
    def _root() -> Path | None:
        save = get_run_config().checkpoint.save
        return Path(save) if save and "://" not in save and torch.distributed.get_rank() == 0 else None
