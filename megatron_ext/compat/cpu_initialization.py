"""Under --use-cpu-initialization Megatron leaves the model on the CPU, where its optimizer refuses it.

FSDP places the weights itself. So does the ZeRO engine, which takes the place of this function.
"""

from typing import Any

import torch
from megatron.training.models import dist_utils


def install() -> None:
    wrap = dist_utils._ddp_wrap

    def move_and_wrap(chunks: list[Any], *args: Any, **kwargs: Any) -> Any:
        if not (kwargs["use_torch_fsdp2"] or kwargs["use_megatron_fsdp"]):
            for chunk in chunks:
                if chunk.config.use_cpu_initialization:
                    chunk.cuda(torch.cuda.current_device())
        return wrap(chunks, *args, **kwargs)

    dist_utils._ddp_wrap = move_and_wrap
