"""Put DeepSpeed's engine into Megatron's loop. This applies only under `--deepspeed`."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.training import training
from megatron.training.models import dist_utils

from ..patching import patch, require_version
from ..without_gpu import libraries

DEEPSPEED_VERSION = "0.20"


def install_engine(
    wrap: Callable[[torch.nn.Module], torch.nn.Module], make_optimizer: Callable[..., Any]
) -> None:
    """Have Megatron call `wrap` for each model chunk, and `make_optimizer` in place of its own.

    Upstream: Megatron has no setting for a data-parallel wrapper or an optimizer that is not its own.
    """
    # Checkpoints are cut from the engine's own buffers, whose arrangement is no public interface.
    require_version("deepspeed", DEEPSPEED_VERSION)
    patch(dist_utils, _ddp_wrap=lambda chunks, *args, **kwargs: [wrap(chunk) for chunk in chunks])
    patch(training, get_megatron_optimizer=make_optimizer)
    if not torch.cuda.is_available():
        libraries.skip_deepspeed_shared_memory()
        libraries.allow_deepspeed_fp16()
