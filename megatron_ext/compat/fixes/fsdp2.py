"""Let a run under --use-torch-fsdp2 average its loss by token, save its optimizer, and resume exactly."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing import optimizer as sharded_optimizer
from megatron.core.distributed import TorchFullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ..patching import patch
from .checkpoint_hooks import around_loading, watching_reads


def divide_fsdp2_gradients_by_tokens() -> None:
    """Let --calculate-per-token-loss work under FSDP2.

    Upstream: the wrapper inherits a `scale_gradients` that does nothing. The gradients are then too large by
    the number of tokens on a rank.
    """

    def scale_gradients(self: Any, per_token: torch.Tensor) -> None:
        gradients = [each.grad.to_local() for each in self.parameters() if each.grad is not None]
        # Megatron expects a sum over the ranks, and FSDP2 has averaged.
        torch._foreach_mul_(gradients, per_token * self.process_group.size())

    patch(TorchFullyShardedDataParallel, scale_gradients=scale_gradients)


def match_fsdp2_parameters() -> None:
    """Let Megatron find each parameter's place in the checkpoint, for the optimizer's state.

    Upstream: it matches the two by the identity of the rank's shard, which it asks of `to_local`. For a
    parameter, torch 2.14 returns a new view each time. So the first save fails with a KeyError.
    """
    patch(sharded_optimizer, to_local_if_dtensor=lambda x: x._local_tensor if isinstance(x, DTensor) else x)


def restore_fsdp2_steps() -> None:
    """Restore Adam's step count after a resume.

    Upstream: under FSDP2, Megatron loads the optimizer's tensors in place and drops the rest of its state.
    Adam then corrects the bias of its moments as at step 1, and nothing says so.
    """

    def load_and_restore(load: Any, model: Any, optimizer: Any, *args: Any, **options: Any) -> Any:
        if not options.get("skip_load_to_model_and_opt") or optimizer is None:
            return load(model, optimizer, *args, **options)
        steps: list[int] = []

        def note_steps(state: dict[str, Any], folder: object, is_whole: bool) -> None:
            steps.extend(_steps_in(state.get("optimizer")) if is_whole else ())

        with watching_reads(lambda request: None, note_steps):
            result = load(model, optimizer, *args, **options)
        for part in optimizer.chained_optimizers if steps else ():
            _set_step(part.optimizer, max(steps))
        return result

    around_loading(load_and_restore)


def _steps_in(state: Any) -> Iterator[int]:
    if isinstance(state, dict):
        yield from (int(state[key]) for key in ("step", "common_step") if key in state)
    if isinstance(state, dict | list):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _steps_in(part)


def _set_step(adam: torch.optim.Optimizer, step: int) -> None:
    """Set the step count. torch's Adam stores it per parameter, and the fused Adam per group."""
    if isinstance(adam, torch.optim.Adam):
        for state in adam.state.values():
            state["step"] = torch.tensor(float(step))
    else:
        for group in adam.param_groups:
            group["step"] = step


PATCHES = [divide_fsdp2_gradients_by_tokens, match_fsdp2_parameters, restore_fsdp2_steps]
