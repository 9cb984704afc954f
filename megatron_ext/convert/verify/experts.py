"""Compare a layer's router and each of its experts with Megatron's. A near tie does not count as a fault."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...hf.carried.interface import set_until
from .stages import TOLERANCE, DivergenceError, relative_errors


def check_router(mlp: Any, expected: Mapping[str, Tensor], place: str) -> None:
    """Require Megatron's choice for every probe, or one that it made when its logits were nudged."""
    wanted, routed = expected["probe_chosen"], []

    def record(hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        routed.append((_spread(indices, wanted), torch.zeros(wanted.shape).scatter(1, indices, weights)))
        return torch.zeros_like(hidden)

    with ExitStack() as undo:
        set_until(undo, mlp.experts, "forward", record)
        mlp.forward(expected["probe_inputs"][None])
    ((chosen, weights),) = routed
    beyond_ties = (chosen & ~expected["probe_possible"]) | (expected["probe_certain"] & ~chosen)
    if wrong := int(beyond_ties.any(-1).sum()):
        raise DivergenceError(
            place, f"the router chooses other experts for {wrong} of {len(chosen)} inputs, with no near tie"
        )
    errors = relative_errors(expected["probe_weights"], weights)[(chosen == wanted).all(-1)]
    if (errors > TOLERANCE).any():
        raise DivergenceError(place, f"the router's weights differ by up to {errors.max():.1e} of their size")


def check_experts(mlp: Any, expected: Mapping[str, Tensor], place: str) -> None:
    inputs, wanted = expected["expert_inputs"], expected["expert_outputs"]
    indices = torch.arange(len(wanted)).repeat_interleave(len(inputs))[:, None]
    outputs = mlp.experts(inputs.repeat(len(wanted), 1), indices, torch.ones(indices.shape))
    errors = relative_errors(wanted.flatten(1), outputs.view(len(wanted), -1))
    if wrong := (errors > TOLERANCE).nonzero().flatten().tolist():
        raise DivergenceError(
            place,
            f"expert {wrong[0]} differs by {errors[wrong[0]]:.1e} of its size "
            f"({len(wrong)} of {len(wanted)} experts differ)",
        )


@contextmanager
def following_megatron(mlp: Any, expected: Mapping[str, Tensor]) -> Iterator[list[int]]:
    """Route a token to Megatron's experts if a near tie would route it elsewhere. Yield the count, in a list.

    The router has been checked by then. A token whose input is wrong stays wrong, and is caught.
    """
    wanted, wanted_weights = (expected[name].repeat(2, 1) for name in ("chosen", "weights"))  # two streams
    tipped = [0]

    def reroute(experts: Any, inputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        hidden, indices, weights = inputs
        differs = (_spread(indices, wanted) != wanted).any(-1, keepdim=True)
        tipped[0] = int(differs.chunk(2)[1].sum())
        theirs = wanted.float().topk(indices.size(1)).indices
        return (
            hidden,
            theirs.where(differs, indices),
            wanted_weights.gather(1, theirs).where(differs, weights),
        )

    with mlp.experts.register_forward_pre_hook(reroute):
        yield tipped


def _spread(indices: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).scatter(1, indices, True)
