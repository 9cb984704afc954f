"""Check that the optimizer's master weights belong to the model's weights, at a save and after a load.

Up to release 0.2, ZeRO with "round_robin_gradients" saved the optimizer's state under the wrong names. The
model's own weights were right.
"""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.training import get_run_config
from torch import Tensor

from ...compat.fixes.checkpoint_hooks import around_loading, watching_reads
from ...errors import DirgeoError
from .config import CHECKED, ZERO
from .config_file import ConfigFile


def masters_match(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Tell whether each master tensor rounds to its weights, on every rank. All ranks must call it."""
    device = torch.cuda.current_device()
    differs = torch.zeros((), dtype=torch.int32, device=device)
    for master, weights in pairs:
        rounded, weights = master.detach().to(weights.dtype), weights.detach().to(master.device)
        differs |= ((rounded != weights) & ~weights.isnan()).any().to(device)
    dist.all_reduce(differs, dist.ReduceOp.MAX)
    return not differs.item()


def check_state_at_each_load() -> None:
    """Make each load refuse an optimizer state that was saved under the wrong names, under either engine."""

    def load_and_check(load: Any, model: Any, optimizer: Any, *args: Any, **options: Any) -> Any:
        saved: list[Any] = [None]
        with watching_reads(lambda request: None, lambda state, *_: saved.append(state.get("args"))):
            step, *_ = result = load(model, optimizer, *args, **options)
        # A fine-tune begins at step 0, with a new optimizer.
        has_state = step and optimizer is not None and get_run_config().checkpoint.load_optim
        if has_state and getattr(saved[-1], "deepspeed", False) and not hasattr(saved[-1], CHECKED):
            _check(saved[-1], model, optimizer)
        return result

    around_loading(load_and_check)


def _check(saved: Namespace, model: list[Any], optimizer: Any) -> None:
    if saved.bf16 or saved.fp16:
        is_intact = masters_match(_pairs(model, optimizer))
    else:  # an fp32 run has no master weights, so check its DeepSpeed JSON
        is_intact = not _had_round_robin(saved)
    if not is_intact:
        raise DirgeoError(
            'An earlier release saved this checkpoint under ZeRO with "round_robin_gradients", and put the '
            "optimizer's state under the wrong names. The model's weights are intact. Add --no-load-optim to "
            "continue from these weights with a new optimizer."
        )


def _pairs(model: list[Any], optimizer: Any) -> Iterable[tuple[Tensor, Tensor]]:
    if hasattr(optimizer, "engine"):
        return optimizer.state.masters_and_weights()
    weights = (each for chunk in model for each in chunk.parameters())
    return ((each.main_param, each) for each in weights if getattr(each, "main_param", None) is not None)


def _had_round_robin(saved: Namespace) -> bool:
    keys = ConfigFile(Path(saved.deepspeed_config)).rest
    stage = saved.zero_stage or keys.get(f"{ZERO}.stage")
    return (
        bool(keys.get(f"{ZERO}.round_robin_gradients")) and stage in (1, 2) and saved.data_parallel_size > 1
    )
