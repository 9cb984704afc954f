"""Pick the code that makes the passes over some tensors."""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

from . import torch_passes
from .errors import DirgeoError
from .projection import Passes


def _load_triton_passes() -> Any:
    choice = os.environ.get("DIRGEO_KERNELS", "").strip().lower() or "auto"
    if choice not in ("auto", "torch"):
        raise DirgeoError(f"DIRGEO_KERNELS is {choice!r}. Set it to auto or torch, or unset it.")
    if choice == "torch" or not torch.backends.cuda.is_built():
        return None
    try:
        # By name: an exported model lacks this package, and transformers would look for any file that an
        # import statement mentions.
        return importlib.import_module(".triton.passes", __package__)
    except ImportError:
        return None


# Now and not on first use, because torch.compile cannot trace an import.
_triton_passes = _load_triton_passes()


def passes_for(*tensors: Tensor) -> Passes:
    """Triton's kernels where they can take all of `tensors`, and plain torch elsewhere."""
    if _triton_passes is not None and all(_on_recent_gpu(x) and _triton_passes.supports(x) for x in tensors):
        return _triton_passes
    return torch_passes


def _on_recent_gpu(x: Tensor) -> bool:
    """Triton supports Ampere and later."""
    return x.device.type == "cuda" and torch.cuda.get_device_properties(x.device).major >= 8
