"""Pick the code that makes the passes over a tensor."""

from torch import Tensor

from . import torch_passes
from .projection import Passes


def passes_for(x: Tensor) -> Passes:
    return torch_passes
