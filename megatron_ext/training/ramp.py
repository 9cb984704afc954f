"""Update the layers' scales at each step while an edit is ramped in."""

from typing import Any

from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext

from ..checkpoints.record import record_in_arguments
from ..geometry.edit import Edit
from ..geometry.ramp import Ramp, scales_of
from ..mcore.spec import EditedLayer


class RampScales(Callback):
    """Sets the scales of the edit before each step.

    The scales depend only on the step number, so a resume needs no state and the ranks need not communicate.
    """

    def __init__(self, ramp: Ramp) -> None:
        self.ramp = ramp
        self.edit: Edit | None = None

    def on_data_init_start(self, context: CallbackContext) -> None:
        self._set(context, context.train_state.iteration)  # for a validation that comes before any step

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._set(context, context.train_state.iteration + 1)

    def _set(self, context: CallbackContext, step: int) -> None:
        edit = self.ramp.edit_at(step)
        if edit != self.edit:
            self.edit = edit
            record_in_arguments(get_args(), edit)
            set_scales(context.model, edit)


def set_scales(chunks: list[Any], edit: Edit) -> None:
    """Set the scales of every edited layer to the scales of `edit`."""
    for layer in (x for chunk in chunks for x in chunk.modules() if isinstance(x, EditedLayer)):
        layer.set_scales(*scales_of(edit))
