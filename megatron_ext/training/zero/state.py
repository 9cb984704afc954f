"""Save and load the engine's state under the keys of Megatron's own optimizer.

So the state is part of Megatron's checkpoint, and the same tracker file commits it. It can be resumed under
either engine, any stage and any number of ranks.
"""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.optimizer import distrib_optimizer
from megatron.core.optimizer.optimizer import MegatronOptimizer
from torch import Tensor

from .boxes import pieces
from .model import PIECES, ZeroModel, fill
from .shares import Share, masters, shares, whole_shape

MOMENTS = ("exp_avg", "exp_avg_sq")

# Settings that belong to one Adam implementation, and must not be passed to another.
PRIVATE = ("params", "fused", "foreach", "capturable", "differentiable", "step")


class AdamState:
    def __init__(self, model: ZeroModel, adam: torch.optim.Optimizer, scaler: Any) -> None:
        self.model, self.adam, self.scaler = model, adam, scaler
        self.mixed_precision = model.config.fp16 or model.config.bf16
        self.views: dict[str, Tensor] = {}
        for master in masters(model.zero):
            # Adam would make these at its first step, which is too late for a load.
            self.adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
        self._set_step(0)

    def sharded_state_dict(self, metadata: dict[str, Any] | None) -> dict[str, Any]:
        entries = self.model.checkpoint_entries(metadata)
        own: dict[str, Any] = {}
        for share in self._shares():
            entry, shape = entries[id(share.parameter)], whole_shape(share.parameter)
            for name, buffer in self._buffers(share, metadata or {}):
                own |= pieces(entry, shape, share.start, share.within(buffer), f"optimizer.state.{name}.")
        self.views = {name: piece.data for name, piece in own.items()}
        return {**self._common_state(), PIECES: own}

    def masters_and_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what will be saved as each share's master weights, and the model's weights of that name."""
        rank = mpu.get_data_parallel_rank()
        return ((share.within(share.master), share.weights(rank)) for share in self._shares())

    def _shares(self) -> Iterator[Share]:
        group = mpu.get_data_parallel_group()
        return shares(self.model.zero, self.model.parameters(), group.rank(), group.size())

    def _buffers(self, share: Share, metadata: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        for name in MOMENTS:
            yield name, self.adam.state[share.master][name]
        if self.mixed_precision:
            # Only a checkpoint of the distributed optimizer has a sharding type.
            yield "param" if "distrib_optim_sharding_type" in metadata else "fp32_param", share.master

    def _common_state(self) -> dict[str, Any]:
        step = int(self.adam.state[masters(self.model.zero)[0]]["step"])
        groups = [{"bias_correction": True, **_settings(group)} for group in self.adam.param_groups]
        # The fused Adams that Megatron prefers count steps by group, and torch's by parameter.
        if distrib_optimizer.HAVE_APEX_OR_TE:
            adam = {"param_groups": [{**group, "step": step} for group in groups]}
        else:
            adam = {"param_groups": groups, "state": {"common_step": step}}  # type: ignore[dict-item]
        if not self.mixed_precision:
            return adam
        return {"optimizer": adam, **({"grad_scaler": self.scaler.state_dict()} if self.scaler else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fill(self.views, state.get(PIECES, {}))
        adam = state.get("optimizer", state)
        steps = [group["step"] for group in adam["param_groups"] if "step" in group]
        self._set_step(int(adam.get("state", {}).get("common_step", max(steps, default=0))))
        groups = self.adam.param_groups
        current = [{**group, "params": []} for group in groups]
        saved = [{**group, "params": []} for group in adam["param_groups"]]
        matched = MegatronOptimizer._filter_and_reorder_param_groups(current, saved)
        for group, saved_group in zip(groups, matched, strict=True):
            group.update({key: value for key, value in _settings(saved_group).items() if key in group})
        if self.scaler and "grad_scaler" in state:
            self.scaler.load_state_dict(state["grad_scaler"])

    def _set_step(self, step: int) -> None:
        for master, state in self.adam.state.items():
            if isinstance(self.adam, torch.optim.AdamW | torch.optim.Adam):
                state["step"] = torch.full((), float(step), device=master.device)
            else:
                state["step"] = step


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in PRIVATE}
