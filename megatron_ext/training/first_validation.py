"""Validate trained weights before a new run's first step, to show the jump in loss that a new edit causes."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.utils import get_model_config
from megatron.training import get_args, get_run_config
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.training import build_train_valid_test_data_iterators, evaluate_and_print_results

from ..settings.table import uses_cuda_graphs
from .configure import RunPlan
from .recorder import Recorder


def begins_from_other_weights(run: RunPlan) -> bool:
    """Tell whether this launch begins a run from a checkpoint, and is no resume of its own."""
    args, start = run.args, run.start
    if start is None or uses_cuda_graphs(args):  # a graph must first meet a training step
        return False
    is_new_edit = start.edit != run.edit and not (start.ramp and start.ramp == run.ramp)
    return start.finetune or (args.dirgeo_change_edit and (args.load != args.save or is_new_edit))


class FirstValidation(Callback):
    """Uses loaders of its own and leaves every count as it was, so that the run goes on as without it."""

    def __init__(
        self, forward_step: Callable[..., Any], datasets: dict[Any, Any], recorder: Recorder
    ) -> None:
        """`datasets` will hold those of each virtual stage, once Megatron has built them."""
        self.forward_step, self.datasets, self.recorder = forward_step, datasets, recorder

    def on_train_start(self, context: CallbackContext) -> None:
        state = context.train_state
        if not state.do_valid or state.iteration >= get_run_config().train.train_iters:
            return
        consumed = state.consumed_valid_samples
        self.recorder.is_before_first_step = True
        with torch.random.fork_rng(devices=[]):  # a loader draws its seed from the host's generator
            iterators = [_validation_iterator(datasets) for datasets in self.datasets.values()]
            evaluate_and_print_results(
                f"iteration {state.iteration}, before the first step",
                self.forward_step,
                iterators if get_args().virtual_pipeline_model_parallel_size else iterators[0],
                context.model,
                state.iteration,
                None,
                get_model_config(context.model[0]),
                write_to_tensorboard=False,
            )
        self.recorder.is_before_first_step = False
        state.consumed_valid_samples = consumed


def _validation_iterator(datasets: Any) -> Any:
    def provide(sample_counts: Any) -> Any:
        return datasets[0], datasets[1], None

    provide.is_distributed = True  # type: ignore[attr-defined]  # every rank calls it
    return build_train_valid_test_data_iterators(provide, build_train_dataloader=False)[1]
