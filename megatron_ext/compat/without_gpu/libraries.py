"""Keep Megatron, DeepSpeed and llmcompressor from the parts of them that need a GPU.

Each function imports its own library, since a caller has only one of them in use.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..patching import patch, patched, require_version


def hide_gpu_libraries() -> None:
    """Keep Megatron from choosing GPU libraries. Call it before Megatron is imported.

    Upstream: Megatron takes its optimizer, norms and weight gradients from Transformer Engine or Apex
    whenever they import, as they do in NVIDIA's container on a login node. Their kernels then fail on CPU
    tensors. So do those of flash-linear-attention and mamba-ssm, in a hybrid.
    """
    for name in ("transformer_engine", "apex", "fused_weight_gradient_mlp_cuda", "fla", "mamba_ssm"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # None makes the import raise


def skip_deepspeed_shared_memory() -> None:
    """Let DeepSpeed start without a compiler.

    Upstream: on a CPU, it spends minutes compiling an all-reduce that only its inference uses.
    """
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def allow_deepspeed_fp16() -> None:
    """Let DeepSpeed train in fp16 on any CPU, as torch and Megatron do.

    Upstream: it refuses fp16 on a CPU that has no instructions for it.
    """
    import deepspeed

    patch(deepspeed.get_accelerator(), is_fp16_supported=lambda: True)


@contextmanager
def unpinned_without_accelerator() -> Iterator[None]:
    """Keep llmcompressor's AWQ from pinning memory, which only speeds up the copy to a device.

    Upstream: it always pins, and torch refuses that without an accelerator.
    """
    if torch.accelerator.is_available():
        yield
        return
    require_version("llmcompressor", "0.15")
    from llmcompressor.pipelines.cache import IntermediatesCache

    with patched(IntermediatesCache, pin_memory=lambda *args: None):
        yield
