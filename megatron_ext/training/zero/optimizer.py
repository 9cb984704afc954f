"""Put the engine in the place of Megatron's optimizer."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.grad_scaler import ConstantGradScaler, DynamicGradScaler
from megatron.training import get_run_config
from torch import Tensor

from ...errors import DirgeoError, Diverged
from .masters import masters_match
from .model import ZeroModel
from .state import AdamState


class ZeroOptimizer:
    """Wraps the engine in the optimizer interface that Megatron's loop, scheduler and checkpoints use."""

    is_stub_optimizer = False

    def __init__(self, engine: Any, model: ZeroModel, config: OptimizerConfig) -> None:
        self.engine, self.model, self.config = engine, model, config
        self.scaler = _loss_scaler(config)
        self.state = AdamState(model, engine.basic_optimizer, self.scaler)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.engine.basic_optimizer.param_groups

    def zero_grad(self) -> None:
        """Only set the loss scale for the next step. The engine clears its gradients when it steps."""
        if self.scaler:
            self.engine.optimizer.loss_scaler.cur_scale = self.scaler.scale.item()

    def get_loss_scale(self) -> Tensor:
        return self.scaler.scale if self.scaler else torch.ones(1)

    def scale_loss(self, loss: Tensor) -> Tensor:
        if loss.requires_grad:
            return self.engine.scale(loss)
        # The auxiliary losses of experts and of multi-token prediction pass a constant 1 to read the scale.
        return loss * self.scaler.scale if self.scaler else loss

    def step(self) -> tuple[bool, float | None, None]:
        with self._weighted(self.model.token_weight):
            self.engine.step()
        applied = self.engine.was_step_applied()
        if self.scaler:
            self.scaler.update(found_inf=not applied)
        norm = float(self.engine.get_global_grad_norm()) if applied else math.nan
        if not (self.scaler or 0 <= norm < math.inf) and get_run_config().ddp.check_for_nan_in_grad:
            raise Diverged("The gradients are not finite. Resume from the last checkpoint with a lower --lr.")
        return applied, norm if applied else None, None

    @contextmanager
    def _weighted(self, weight: float) -> Iterator[None]:
        """Multiply the gradients by `weight` before clipping. If ZeRO unscales them, this costs nothing."""
        zero = self.engine.optimizer
        if isinstance(zero, BF16_Optimizer):
            if weight != 1:
                torch._foreach_mul_(zero.fp32_groups_gradients_flat, weight)
            yield
            return
        scale = zero.loss_scaler.cur_scale
        zero.loss_scaler.cur_scale = scale / weight
        yield
        zero.loss_scaler.cur_scale = scale

    def reload_model_params(self) -> None:
        self.engine.optimizer.refresh_fp32_params()

    def sharded_state_dict(
        self, model_state: dict[str, Any], is_loading: bool = False, metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        if not (is_loading or masters_match(self.state.masters_and_weights())):
            raise DirgeoError(
                "ZeRO's master weights do not match the model's weights, so this checkpoint was not saved. "
                "The previous checkpoint is intact. Resume from it with a --deepspeed_config from "
                "examples/deepspeed."
            )
        return self.state.sharded_state_dict(metadata)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state.load_state_dict(state)


def _loss_scaler(config: OptimizerConfig) -> Any:
    """Return Megatron's loss scaler, so both engines follow the same flags and read each other's state."""
    if not config.fp16:
        return None
    if config.loss_scale:
        return ConstantGradScaler(config.loss_scale)
    growth, backoff = 2.0, 0.5
    scales = config.initial_loss_scale, config.min_loss_scale
    return DynamicGradScaler(*scales, growth, backoff, config.loss_scale_window, config.hysteresis)
