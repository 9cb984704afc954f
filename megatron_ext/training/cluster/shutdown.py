"""End a rank without hanging, however it leaves Megatron's loop.

A CUDA graph holds the NCCL communicators that it captured, and destroying a communicator waits until the
graph is freed. `destroy_model_parallel` frees the graphs, so it must come before `destroy_process_group`.
"""

import atexit
import signal
from argparse import Namespace
from types import TracebackType
from typing import Self

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training.callbacks import Callback, CallbackContext

from ...settings.table import uses_cuda_graphs

SECONDS_TO_EXIT_AFTER_A_FAILURE = 60


class Shutdown(Callback):
    """Disconnects the rank. Use it as a context manager around `pretrain`, and also pass it as a callback."""

    def __init__(self, args: Namespace) -> None:
        self.uses_graphs = uses_cuda_graphs(args) or args.optimizer_cuda_graph
        self.has_trained = self.loop_ended = False

    def on_train_step_end(self, context: CallbackContext) -> None:
        self.has_trained = True

    def on_train_end(self, context: CallbackContext) -> None:
        self.loop_ended = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        # On a signal, --exit-interval or --exit-duration-in-mins, all ranks end the loop and call sys.exit.
        if error is None or (isinstance(error, SystemExit) and self.loop_ended):
            _disconnect()
        elif self.uses_graphs:
            # This rank may have failed alone, so it cannot wait for the others. The launcher ends them once
            # this rank has exited. SIGALRM forces the exit if Python hangs on a communicator.
            atexit.register(signal.alarm, SECONDS_TO_EXIT_AFTER_A_FAILURE)


def _disconnect() -> None:
    if dist.is_initialized():
        dist.barrier()  # or rank 0 could take the store away from a rank that still needs it
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
