"""Put the engine in the place of Megatron's data-parallel wrapper."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.distributed import TorchFullyShardedDataParallel, finalize_model_grads
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.utils import get_model_config, unwrap_model
from torch import Tensor

from ...compat.patching import patch
from .boxes import Entry, is_entry, pieces
from .shares import is_partitioned, own_weights, whole_shape

PIECES = "zero_pieces"


class ZeroModel(TorchFullyShardedDataParallel):
    """Runs a model chunk through the engine. The base class only lets Megatron's `unwrap_model` unwrap it."""

    def __init__(self, module: torch.nn.Module) -> None:
        _BaseDataParallel.__init__(self, get_model_config(module), module)
        self.whole_state_dict = unwrap_model(module).sharded_state_dict
        self.token_weight = 1.0
        """What this step's averaged gradients must still be multiplied by."""
        self.config.finalize_model_grads_func = self._finalize
        if self.config.tensor_model_parallel_size > 1:
            reduce_replicated_gradients(module, self.config)

    def attach(self, engine: Any) -> None:
        # Storing the engine itself as an attribute would register the parameters a second time.
        self.call: Callable[..., Any] = engine.__call__
        self.zero = engine.optimizer
        self.partitioned = engine.zero_optimization_partition_weights()
        if self.partitioned:
            # A save or a load asks the unwrapped model for its tensors, which ZeRO-3 has emptied.
            patch(unwrap_model(self.module), sharded_state_dict=self._partitioned_state_dict)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def _finalize(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """Run Megatron's `finalize_model_grads`, but only for the routers' balancing and the token count."""

        def scale_gradients(per_token: Tensor) -> None:
            # Megatron would have summed over the data-parallel ranks, where ZeRO averages.
            self.token_weight = float(per_token) * mpu.get_data_parallel_world_size()

        without_gradients = SimpleNamespace(
            config=self.config,
            ddp_config=None,
            modules=self.modules,
            named_parameters=tuple,
            finish_grad_sync=lambda **_: None,
            scale_gradients=scale_gradients,
        )
        finalize_model_grads([without_gradients], *args, **kwargs)

    def checkpoint_entries(self, metadata: dict[str, Any] | None) -> dict[int, Entry]:
        """How Megatron stores each parameter, by the parameter's id."""
        return {id(e.data): e for e in nested_values(self._describe(metadata=metadata)) if is_entry(e)}

    def _describe(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return Megatron's sharded state dict.

        Megatron reads shapes from the parameters. So each partitioned parameter temporarily gets its full
        shape, with no memory behind it.
        """
        kept = [(p, p.data) for p in self.parameters() if is_partitioned(p)]
        for parameter, data in kept:
            parameter.data = data.new_empty(()).expand(whole_shape(parameter))
        try:
            return self.whole_state_dict(*args, **kwargs)
        finally:
            for parameter, data in kept:
                parameter.data = data

    def _partitioned_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        weights, rest = extract_matching_values(
            self._describe(*args, **kwargs), lambda e: is_entry(e) and is_partitioned(e.data)
        )
        own: dict[str, Any] = {}
        for entry in nested_values(weights):
            own |= pieces(
                entry, whole_shape(entry.data), *own_weights(entry.data, mpu.get_data_parallel_rank())
            )
        self.views = {name: piece.data for name, piece in own.items()}
        return {**rest, PIECES: own}

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        if self.partitioned:
            self.zero.checkpoint_event_prologue()  # drops the gathered copies of the old weights
            fill(self.views, state_dict.get(PIECES, {}))
            self.module.load_state_dict({k: v for k, v in state_dict.items() if k != PIECES}, strict=False)
            self.zero.checkpoint_event_epilogue()
        else:
            self.module.load_state_dict(state_dict, strict=strict)
        if not (self.config.fp16 or self.config.bf16):
            self.zero.refresh_fp32_params()  # Megatron knows of master weights only in 16 bits


def fill(views: dict[str, Tensor], loaded: dict[str, Tensor]) -> None:
    """Copy loaded tensors into `views`. Most loads are in place, but a fully parallel load may copy."""
    for name, view in views.items():
        if loaded[name].data_ptr() != view.data_ptr():
            view.copy_(loaded[name])


def reduce_replicated_gradients(module: torch.nn.Module, config: Any) -> None:
    """Reduce the gradients of replicated parameters over the tensor ranks, during the backward pass.

    Megatron does this after the backward pass, but by then ZeRO has removed the gradients.
    """
    group = mpu.get_tensor_model_parallel_group()

    def reduce(divisor: int, gradient: Tensor) -> Tensor:
        total = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        torch.distributed.all_reduce(total, group=group)
        return total.div_(divisor).to(gradient.dtype)

    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        if getattr(parameter, "average_gradients_across_tp_domain", False):
            parameter.register_hook(partial(reduce, group.size()))
        elif (
            (config.sequence_parallel and getattr(parameter, "sequence_parallel", False))
            or (config.qk_layernorm and ("q_layernorm" in name or "k_layernorm" in name))
            or getattr(parameter, "sum_gradients_across_tp_domain", False)
        ):
            parameter.register_hook(partial(reduce, 1))
