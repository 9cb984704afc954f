"""Let torch's Adam and the fused Adam of Transformer Engine or Apex load each other's state.

Megatron picks one by what is installed. Their moments are the same, but torch's counts steps by parameter
and the fused one by group, and each has settings in its groups that the other lacks.
"""

from typing import Any

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import Float16OptimizerWithFloat16Params, FP32Optimizer

from ..patching import wrap


def install() -> None:
    for wrapper in (FP32Optimizer, Float16OptimizerWithFloat16Params, DistributedOptimizer):
        wrap(wrapper, "load_state_dict")(_translate_and_load)


def _translate_and_load(load_state_dict: Any, self: Any, state_dict: dict[str, Any]) -> None:
    saved = state_dict.get("optimizer", state_dict)
    if isinstance(self.optimizer, (torch.optim.Adam, megatron_optimizer.Adam)) and "param_groups" in saved:
        _translate(saved, self.optimizer)
    load_state_dict(self, state_dict)


def _translate(saved: dict[str, Any], adam: torch.optim.Optimizer) -> None:
    groups, state = saved["param_groups"], saved.get("state", {})
    counts = [state.pop("common_step", None)]
    counts += [entry.pop("step", None) for entry in state.values()]
    step = max(
        (int(count) for count in [*counts, *(g.get("step") for g in groups)] if count is not None), default=0
    )
    for group in groups:
        group.update(adam.defaults | group)
        if not isinstance(group.get("step"), torch.Tensor):  # a tensor is the count of a CUDA graph
            group["step"] = step
    if isinstance(adam, torch.optim.Adam):
        for entry in state.values():
            entry["step"] = torch.tensor(float(step))
