"""Validate trained weights before a new run's first step, to show the jump in loss that a new edit causes."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.utils import get_model_config
from megatron.training import print_rank_last
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.training import build_train_valid_test_data_iterators, evaluate_and_print_results

from ..geometry.edit import NONE, Edit
from ..geometry.ramp import Ramp
from ..settings.table import uses_cuda_graphs
from .configure import RunPlan
from .ramp import set_scales
from .recorder import Recorder


def begins_from_other_weights(run: RunPlan) -> bool:
    """Return whether this launch starts a new run from a checkpoint, instead of resuming its own run."""
    args, start = run.args, run.start
    if start is None or uses_cuda_graphs(args):  # a graph's first use must be a training step
        return False
    is_new_edit = start.edit != run.edit and not (start.ramp and start.ramp == run.ramp)
    return start.finetune or (args.dirgeo_change_edit and (is_new_edit or not start.is_own))


class FirstValidation(Callback):
    """Validates before the first step.

    It uses separate data loaders and restores every counter, so the rest of the run is not affected.
    """

    def __init__(
        self, run: RunPlan, forward_step: Callable[..., Any], datasets: dict[Any, Any], recorder: Recorder
    ) -> None:
        """`datasets` is filled in later, when Megatron has built the datasets of each virtual stage."""
        self.run, self.forward_step, self.datasets, self.recorder = run, forward_step, datasets, recorder

    def on_train_start(self, context: CallbackContext) -> None:
        run, state = self.run, context.train_state
        if not state.do_valid or state.iteration >= run.config.train.train_iters:
            return
        assert run.start
        now = run.ramp.edit_at(state.iteration) if run.ramp else run.edit
        first = self._validate(context, now)
        self.recorder.began_with(first)
        old, new = run.start.edit or Edit(NONE), run.ramp.end if run.ramp else run.edit
        # The layers were built for `run.edit`, and only their scales can change.
        if new.is_none or old == new or not Ramp.connects(old, new):
            return
        set_scales(context.model, new if run.ramp else old)
        other = self._validate(context, new if run.ramp else old)
        set_scales(context.model, now)
        with_old, with_new = (first, other) if run.ramp else (other, first)
        softened = ", which the ramp spreads out" if run.ramp else ""
        for before, after in zip(with_old.values(), with_new.values(), strict=True):
            print_rank_last(
                "dirgeo: on these weights, the new edit takes the validation loss from "
                f"{before:.3f} to {after:.3f}{softened}"
            )

    def _validate(self, context: CallbackContext, edit: Edit) -> dict[str, float]:
        state = context.train_state
        consumed = state.consumed_valid_samples
        # A loader draws its seed from the host's generator.
        with torch.random.fork_rng(devices=[]), self.recorder.validating_aside() as losses:
            iterators = [_validation_iterator(datasets) for datasets in self.datasets.values()]
            evaluate_and_print_results(
                f"iteration {state.iteration}, before the first step, with {edit}",
                self.forward_step,
                iterators if self.run.args.virtual_pipeline_model_parallel_size else iterators[0],
                context.model,
                state.iteration,
                None,
                get_model_config(context.model[0]),
                write_to_tensorboard=False,
            )
        state.consumed_valid_samples = consumed
        get_moe_metrics_tracker().clear()  # or the first step would log the validation's balancing losses too
        return losses


def _validation_iterator(datasets: Any) -> Any:
    def provide(sample_counts: Any) -> Any:
        return datasets[0], datasets[1], None

    provide.is_distributed = True  # type: ignore[attr-defined]  # every rank calls it
    return build_train_valid_test_data_iterators(provide, build_train_dataloader=False)[1]
