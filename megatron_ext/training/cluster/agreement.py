"""Run a check or an action on one rank and share the outcome, so that all ranks continue or stop together."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...errors import DirgeoError


def on_first_rank[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Every rank gets its result, or raises its refusal."""
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = function()
        except DirgeoError as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise DirgeoError(outcome[1])
    return outcome[0]
