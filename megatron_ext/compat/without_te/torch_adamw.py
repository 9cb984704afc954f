"""Let the distributed optimizer resume torch's AdamW, which it uses without Transformer Engine and Apex.

Their Adam counts steps once per group, in an int. torch's keeps a tensor for each parameter, made at the
first step, and the distributed optimizer mishandles that in two places.
"""

from typing import Any

import torch
from megatron.core.optimizer import distrib_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from ..patching import wrap


def install() -> None:
    if not distrib_optimizer.HAVE_APEX_OR_TE:
        wrap(DistributedOptimizer, "state_dict")(_create_state_before_loading)
        wrap(DistributedOptimizer, "load_state_dict")(_unshare_loaded_step)


def _create_state_before_loading(state_dict: Any, self: Any) -> dict[str, Any]:
    """A resume asks for the state dict before the first step, which asserts that there is a step count."""
    for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
        if not (state := self.optimizer.state[parameter]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            state.update(step=torch.zeros(()), **moments)
    return state_dict(self)


def _unshare_loaded_step(load_state_dict: Any, self: Any, state_dict: dict[str, Any]) -> None:
    """A load gives all parameters one step tensor. Each then increments it, and bias correction is wrong."""
    load_state_dict(self, state_dict)
    for state in self.optimizer.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].clone()
