"""Move the model to the GPU after CPU initialization.

Under --use-cpu-initialization Megatron leaves it on the CPU, where its optimizer refuses it. FSDP places the
weights itself. So does the ZeRO engine, which takes the place of the function that is patched here.
"""

from typing import Any

import torch
from megatron.training.models import dist_utils

from ..patching import wrap


def install() -> None:
    @wrap(dist_utils, "_ddp_wrap")
    def move_and_wrap(ddp_wrap: Any, chunks: list[Any], *args: Any, **kwargs: Any) -> Any:
        if not (kwargs["use_torch_fsdp2"] or kwargs["use_megatron_fsdp"]):
            for chunk in chunks:
                if chunk.config.use_cpu_initialization:
                    chunk.cuda(torch.cuda.current_device())
        return ddp_wrap(chunks, *args, **kwargs)
