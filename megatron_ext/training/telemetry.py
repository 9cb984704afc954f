"""Log each layer's geometry to TensorBoard and Weights & Biases. Between measurements nothing is attached."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from megatron.training import get_run_config, get_tensorboard_writer, get_wandb_writer
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.config import PretrainConfigContainer

from ..errors import DirgeoError
from ..mcore.meter import GeometryMeter, why_attention_is_unmeasurable
from ..run_record import MEASURES, tag_prefix
from ..settings.table import uses_cuda_graphs
from .step.batch import is_packed


def check_telemetry(run: PretrainConfigContainer) -> list[str]:
    """Refuse what cannot be measured at all, and return a note on what will be left out."""
    config = run.model.transformer
    if not (run.logger.tensorboard_dir or run.logger.wandb_project):
        raise DirgeoError(
            "--dirgeo-log-interval has nowhere to write. Pass --tensorboard-dir or --wandb-project."
        )
    if uses_cuda_graphs(config):
        raise DirgeoError(
            "--dirgeo-log-interval cannot see into --cuda-graph-impl's graphs. Drop one of the two."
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
    def __init__(self, interval: int, record: Callable[[int, dict[str, float]], None]) -> None:
        self.interval, self.record = interval, record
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
        if tensorboard:
            for tag, mean in means.items():
                tensorboard.add_scalar(tag, mean, step)
        if wandb:
            wandb.log(means, step)
