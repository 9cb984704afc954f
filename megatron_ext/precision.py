"""Keep fp32 products in fp32 on a GPU.

NVIDIA's images set a variable that makes torch multiply fp32 matrices in TF32, which has the precision of
fp16. That moves a small model's logits by about 3e-2, without any warning.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

TF32_VARIABLE = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


def uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def turn_tf32_off() -> None:
    # This older switch sets the newer one too. torch raises an error where it finds that the two differ.
    torch.backends.cuda.matmul.allow_tf32 = False


@contextmanager
def true_fp32() -> Iterator[None]:
    """Turn TF32 off for a while, in a process that may be the user's own."""
    was_on = uses_tf32()
    turn_tf32_off()
    try:
        yield
    finally:
        if was_on:
            torch.backends.cuda.matmul.allow_tf32 = True
