"""Log each layer's geometry to TensorBoard and Weights & Biases. Hooks exist only in a measured step."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from megatron.training import get_run_config, get_tensorboard_writer, get_wandb_writer
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer

from ..errors import DirgeoError
from ..geometry.ramp import Ramp, scales_of
from ..mcore.meter import GeometryMeter, why_attention_is_unmeasurable
from ..run_record import MEASURES, tag_prefix
from ..settings.table import uses_cuda_graphs
from .step.batch import is_packed

SUMMARY = "dirgeo-summary/"


def check_telemetry(run: PretrainConfigContainer) -> list[str]:
    """Refuse what cannot be measured at all, and return a note on what will be left out."""
    config = run.model.transformer
    if not (run.logger.tensorboard_dir or run.logger.wandb_project):
        raise DirgeoError(
            "--dirgeo-log-interval needs a place to log to. Pass --tensorboard-dir or --wandb-project."
        )
    if uses_cuda_graphs(config):
        raise DirgeoError(
            "--dirgeo-log-interval cannot measure inside the graphs of --cuda-graph-impl. Drop one of the "
            "two."
        )
    if flag := _obstacle(run):
        return [f"telemetry: under {flag} the value ratio and the self-attention weight are not logged"]
    return []


def _obstacle(run: PretrainConfigContainer) -> str | None:
    config = run.model.transformer
    tokens = max(
        run.train.micro_batch_size * config.max_seq_length_per_sample, config.max_seqlen_per_dp_cp_rank or 0
    )
    return why_attention_is_unmeasurable(config, tokens if is_packed(run) else 0)


class Telemetry(Callback):
    def __init__(
        self, interval: int, ramp: Ramp | None, record: Callable[[int, dict[str, float]], None]
    ) -> None:
        self.interval, self.ramp, self.record = interval, ramp, record
        self.hooks = ExitStack()
        self.measuring: tuple[int, GeometryMeter] | None = None

    def on_train_step_start(self, context: CallbackContext) -> None:
        step = context.train_state.iteration + 1
        if step % self.interval == 0:
            run, device = get_run_config(), torch.cuda.current_device()
            meter = GeometryMeter(run.model.transformer.num_layers, device, _obstacle(run) is None)
            self.hooks.enter_context(meter.attached(context.model))
            self.measuring = step, meter

    def on_train_step_end(self, context: CallbackContext) -> None:
        if self.measuring is None:
            return
        (step, meter), self.measuring = self.measuring, None
        self.hooks.close()
        torch.distributed.all_reduce(meter.totals)
        tensorboard, wandb = get_tensorboard_writer(), get_wandb_writer()
        if not (tensorboard or wandb):
            return
        means = {
            f"{tag_prefix(name)}{layer:02d}": total / count
            for layer, measures in enumerate(meter.totals.tolist())
            for name, (total, count) in zip(MEASURES, measures, strict=True)
            if count
        }
        self.record(step, means)
        series = means | _summary(means)
        if self.ramp:
            scales = scales_of(self.ramp.edit_at(step))
            series |= dict(zip((f"{SUMMARY}parallel-scale", f"{SUMMARY}perp-scale"), scales, strict=True))
        for tag, value in series.items() if tensorboard else ():
            tensorboard.add_scalar(tag, value, step)
        if wandb:
            wandb.log(series, step)


def _summary(means: dict[str, float]) -> dict[str, float]:
    """Return each measure's mean and extremes over the layers. A NaN in one layer shows in all three."""
    summary = {}
    for name in MEASURES:
        if layers := [mean for tag, mean in means.items() if tag.startswith(tag_prefix(name))]:
            for word, reduce in (("mean", np.mean), ("min", np.min), ("max", np.max)):
                summary[f"{SUMMARY}{name}/{word}"] = float(reduce(layers))
    return summary
