"""Keep Megatron from choosing GPU libraries on a machine with no GPU.

Megatron takes its optimizer and norms from Transformer Engine or Apex whenever they import, as they do in
NVIDIA's container on a login node. Their kernels then fail on CPU tensors.
"""

import sys


def hide_gpu_libraries() -> None:
    for name in ("transformer_engine", "apex"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # None makes the import raise
