"""Fix how Megatron's optimizers load their state."""

from typing import Any

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.optimizer import distrib_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import (
    Float16OptimizerWithFloat16Params,
    FP32Optimizer,
    MegatronOptimizer,
)

from ..patching import patch, wrap


def translate_adam_state() -> None:
    """Let torch's Adam and the fused Adam of Transformer Engine or Apex load each other's state.

    Upstream: Megatron picks one by what is installed, and loads the state as it was saved. Their moments are
    the same, but torch's counts steps by parameter and the fused one by group, and each has settings in its
    groups that the other lacks. Under --optimizer-cuda-graph the fused one needs its step and its rate as
    tensors on the GPU, and a checkpoint gives it numbers or tensors on the host.
    """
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
        group.update(step=step, lr=float(group["lr"]))
        if getattr(adam, "capturable", False):
            device = torch.cuda.current_device()
            group["step"] = torch.tensor([step], dtype=torch.int32, device=device)
            group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=device)
    if isinstance(adam, torch.optim.Adam):
        for entry in state.values():
            entry["step"] = torch.tensor(float(step))


def compare_steps_as_numbers() -> None:
    """Let the distributed optimizer save under --optimizer-cuda-graph.

    Upstream: it asserts that a set of its groups' steps has one element. There each step is a tensor, and a
    set tells tensors apart by their identity.
    """

    def common_step(groups: list[dict[str, Any]]) -> int | None:
        return original([group | {"step": int(group["step"])} for group in groups if "step" in group])

    original = DistributedOptimizer._common_group_step
    patch(DistributedOptimizer, _common_group_step=staticmethod(common_step))


def create_sgd_state() -> None:
    """Let a run with --optimizer sgd resume.

    Upstream: to load a distributed checkpoint, Megatron first has the optimizer make its empty state. It
    gives SGD no function for that, so such a run saves, and crashes when it is resumed.
    """

    @wrap(MegatronOptimizer, "__init__")
    def with_empty_state(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.init_state_fn is None and not self.config.use_distributed_optimizer:
            self.init_state_fn = _make_momentum


def _make_momentum(optimizer: Any, config: Any = None) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("momentum") else ():
            optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def create_adamw_state() -> None:
    """Let the distributed optimizer resume torch's AdamW, which it uses without Transformer Engine and Apex.

    Upstream: a resume asks for the state dict before the first step, and that asserts a step count. torch's
    AdamW makes its count only at the first step.
    """
    if distrib_optimizer.HAVE_APEX_OR_TE:
        return

    @wrap(DistributedOptimizer, "state_dict")
    def with_empty_state(state_dict: Any, self: Any) -> dict[str, Any]:
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
            if not (state := self.optimizer.state[parameter]):
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                state.update(step=torch.zeros(()), **moments)
        return state_dict(self)


def unshare_adamw_steps() -> None:
    """Correct the bias correction of torch's AdamW after the distributed optimizer has resumed.

    Upstream: a load gives all parameters one step tensor, and each of them then increments it.
    """
    if distrib_optimizer.HAVE_APEX_OR_TE:
        return

    @wrap(DistributedOptimizer, "load_state_dict")
    def load_and_unshare(load_state_dict: Any, self: Any, state_dict: dict[str, Any]) -> None:
        load_state_dict(self, state_dict)
        for state in self.optimizer.state.values():
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].clone()


PATCHES = [
    translate_adam_state,
    compare_steps_as_numbers,
    create_sgd_state,
    create_adamw_state,
    unshare_adamw_steps,
]
