"""Start attention's output projection at zero, which is a control for the edit.

Both this control and the edit make a new model's attention add little to the residual stream. If the control
matches the edit's gain, the gain comes from the initialization.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor


def with_zero_output(attention: ModuleSpec) -> ModuleSpec:
    """Return the spec of an attention whose output projection starts at zero."""
    build = partial(_build_at_zero, attention.submodules.linear_proj)
    return replace(attention, submodules=replace(attention.submodules, linear_proj=build))


def _build_at_zero(
    build: Callable[..., torch.nn.Module], *args: Any, init_method: Callable[[Tensor], object], **kwargs: Any
) -> torch.nn.Module:
    return build(*args, init_method=partial(_draw_and_zero, init_method), **kwargs)


def _draw_and_zero(init_method: Callable[[Tensor], object], weight: Tensor) -> Tensor:
    # Drawing advances the generator, so all other weights match the baseline with the same seed.
    init_method(weight)
    return torch.nn.init.zeros_(weight)
