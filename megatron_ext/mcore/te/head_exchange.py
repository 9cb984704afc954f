"""Exchange tokens for heads between context-parallel ranks, with an all-to-all."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...geometry.token_places import positions_by_rank


class HeadExchange(NamedTuple):
    """Trades tokens for heads, and back, in `[tokens, ..., heads, dim]` tensors. It is differentiable."""

    group: dist.ProcessGroup
    positions: Tensor
    """Where each token that arrives, rank after rank, belongs in the uncut batch."""
    arrivals: Tensor
    """The inverse of `positions`."""

    @classmethod
    def of(cls, group: dist.ProcessGroup, x: Tensor, starts: Tensor | None = None) -> "HeadExchange":
        """Plan the exchange for the tokens of `x`. `starts` bounds the sequences of a packed batch."""
        if starts is None:
            return cls(group, *_order_of_one_sequence(x.size(0), group.size(), x.device))
        return cls(group, *_order(starts, x.size(0), group.size()))

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _Exchange.apply(self, True, *tensors)

    def to_tokens(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _Exchange.apply(self, False, *tensors)


def _order(starts: Tensor, tokens: int, ranks: int) -> tuple[Tensor, Tensor]:
    positions = positions_by_rank(starts, tokens, ranks)
    index = torch.arange(len(positions), device=positions.device)
    return positions, torch.empty_like(positions).scatter_(0, positions, index)


@lru_cache(maxsize=64)
def _order_of_one_sequence(tokens: int, ranks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return _order(torch.arange(2, device=device) * (tokens * ranks), tokens, ranks)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: HeadExchange, to_heads: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange, ctx.to_heads = exchange, to_heads
        return _exchange(exchange, to_heads, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_exchange(ctx.exchange, not ctx.to_heads, grads)


def _exchange(exchange: HeadExchange, to_heads: bool, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Run an all-to-all for each tensor.

    Each transfer overlaps with packing or unpacking another tensor.
    """
    ranks = exchange.group.size()
    transfers: list[tuple[Tensor, Any]] = []
    for x in tensors:
        if to_heads:
            parts = x.unflatten(-2, (ranks, -1)).movedim(-3, 0).contiguous()
        else:
            parts = x.index_select(0, exchange.positions).unflatten(0, (ranks, -1))
        received = torch.empty_like(parts)
        transfers.append(
            (received, dist.all_to_all_single(received, parts, group=exchange.group, async_op=True))
        )
    results = []
    for received, transfer in transfers:
        transfer.wait()
        if to_heads:
            results.append(received.flatten(0, 1).index_select(0, exchange.arrivals))
        else:
            results.append(received.movedim(0, -3).contiguous().flatten(-3, -2))
    return tuple(results)
