"""Put DeepSpeed's engine into Megatron's loop. These patches apply only under `--deepspeed`.

Megatron has no setting for a data-parallel wrapper, an optimizer or partitioned weights that are not its own.
"""

from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from megatron.training import training
from megatron.training.models import dist_utils

from .patching import patch, require_version

DEEPSPEED_VERSION = "0.20"


def install(wrap: Callable[[torch.nn.Module], torch.nn.Module], make_optimizer: Callable[..., Any]) -> None:
    # Checkpoints are cut from the engine's own buffers, whose arrangement is no public interface.
    require_version("deepspeed", DEEPSPEED_VERSION)
    patch(dist_utils, _ddp_wrap=lambda chunks, *args, **kwargs: [wrap(chunk) for chunk in chunks])
    patch(training, get_megatron_optimizer=make_optimizer)
    if not torch.cuda.is_available():
        _no_shared_memory_op()
        _fp16_on_any_cpu()


def _no_shared_memory_op() -> None:
    """On a CPU, DeepSpeed spends minutes at start compiling an all-reduce that only its inference uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _fp16_on_any_cpu() -> None:
    """DeepSpeed refuses fp16 on a CPU with no instructions for it, where torch and Megatron run it."""
    patch(deepspeed.get_accelerator(), is_fp16_supported=lambda: True)
