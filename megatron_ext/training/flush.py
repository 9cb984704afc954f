"""Write TensorBoard's buffer out before a checkpoint, so that a killed run loses no logged result."""

from megatron.training import get_tensorboard_writer
from megatron.training.callbacks import Callback, CallbackContext


class FlushLogs(Callback):
    """A resume does not repeat the validation of the step that it starts from."""

    def on_eval_end(self, context: CallbackContext) -> None:
        if writer := get_tensorboard_writer():
            writer.flush()

    on_checkpoint_saved = on_train_end = on_eval_end
