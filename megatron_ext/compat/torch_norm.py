"""Without Transformer Engine and Apex, Megatron's norm refuses sequence parallelism.

A norm works token by token, so all that it lacks is the mark that has its gradients summed over the
tensor-parallel ranks.
"""

import copy
from typing import Any

import torch
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm


def install() -> None:
    build = WrappedTorchNorm.__new__

    def build_marked(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        if not config.sequence_parallel:
            return build(cls, config, *args, **kwargs)
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = build(cls, unsplit, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
        return norm

    WrappedTorchNorm.__new__ = staticmethod(build_marked)
