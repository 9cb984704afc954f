"""Keep Megatron from choosing GPU libraries on a machine with no GPU.

Megatron takes its optimizer, norms and weight gradients from Transformer Engine or Apex whenever they import,
as they do in NVIDIA's container on a login node. Their kernels then fail on CPU tensors.
"""

import sys


def hide_gpu_libraries() -> None:
    for name in ("transformer_engine", "apex", "fused_weight_gradient_mlp_cuda"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # None makes the import raise
