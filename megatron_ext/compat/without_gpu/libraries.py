"""Keep Megatron and DeepSpeed from using their parts that need a GPU.

DeepSpeed is imported only when it is used, since a launch without --deepspeed does not need it.
"""

import sys

from ..patching import patch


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
