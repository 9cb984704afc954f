"""Checkpoints of torch's AdamW, which Megatron falls back on without Transformer Engine and Apex.

Their Adam counts steps once a group, in an int. torch's keeps a tensor for each parameter, made at the
first step, and the distributed optimizer mishandles that in two places.
"""

from typing import Any

import torch
from megatron.core.optimizer import distrib_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer


def install() -> None:
    if not distrib_optimizer.HAVE_APEX_OR_TE:
        for patch in PATCHES:
            patch()


def _create_state_before_loading() -> None:
    """A resume asks for the state dict before the first step, which asserts that there is a step count."""
    state_dict = DistributedOptimizer.state_dict

    def state_dict_with_state(self: Any) -> dict[str, Any]:
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
            if not (state := self.optimizer.state[parameter]):
                state["step"] = torch.zeros(())
                state["exp_avg"], state["exp_avg_sq"] = (
                    torch.zeros_like(parameter),
                    torch.zeros_like(parameter),
                )
        return state_dict(self)

    DistributedOptimizer.state_dict = state_dict_with_state


def _unshare_loaded_step() -> None:
    """A load gives all parameters one step tensor. Each then increments it, and bias correction is wrong."""
    load_state_dict = DistributedOptimizer.load_state_dict

    def load_and_unshare(self: Any, state_dict: dict[str, Any]) -> None:
        load_state_dict(self, state_dict)
        for state in self.optimizer.state.values():
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].clone()

    DistributedOptimizer.load_state_dict = load_and_unshare


PATCHES = [_create_state_before_loading, _unshare_loaded_step]
