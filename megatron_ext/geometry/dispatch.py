"""Choose between the Triton kernels and plain torch for some tensors."""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

from ..errors import DirgeoError
from . import torch_passes
from .projection import Passes


def _load_triton_passes() -> tuple[Any, str | None]:
    """The module of Triton's passes, or else the reason why there is none."""
    choice = os.environ.get("DIRGEO_KERNELS", "").strip().lower() or "auto"
    if choice not in ("auto", "torch"):
        raise DirgeoError(f"DIRGEO_KERNELS is {choice!r}. Set it to auto or torch, or unset it.")
    if choice == "torch":
        return None, "DIRGEO_KERNELS is set to torch"
    if not torch.backends.cuda.is_built():
        return None, "this torch was built without CUDA"
    try:
        # By name: an exported model lacks this package, and transformers would look for any file that an
        # import statement mentions.
        return importlib.import_module(".triton.passes", __package__), None
    except ImportError as error:
        return None, f"they cannot be imported ({error})"


# Now and not on first use, because torch.compile cannot trace an import.
_triton_passes, _why_not_loaded = _load_triton_passes()


def passes_for(*tensors: Tensor) -> Passes:
    """Triton's kernels where they can take all of `tensors`, and plain torch elsewhere."""
    return _triton_passes if all(why_not_triton(x) is None for x in tensors) else torch_passes


def why_not_triton(x: Tensor) -> str | None:
    """Why the Triton kernels would not be used for a tensor like `x`; None if they would."""
    if _triton_passes is None:
        return _why_not_loaded
    if not _on_recent_gpu(x):
        return "they need an NVIDIA GPU, Ampere or later"
    return _triton_passes.obstacle(x)


def _on_recent_gpu(x: Tensor) -> bool:
    return x.device.type == "cuda" and torch.cuda.get_device_properties(x.device).major >= 8
