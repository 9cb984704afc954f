"""Locate a rank's tokens in their sequences, under packing and context parallelism.

Context parallelism over R ranks cuts each sequence into 2R chunks. Rank r holds chunk r and then chunk
2R − 1 − r, which evens out the work of causal attention. Everything here stays on the tensors' device, so
the host never waits.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Places(NamedTuple):
    """One number for each of a rank's tokens."""

    sequence: Tensor
    offset: Tensor
    """From the first token that the rank holds of the sequence."""
    chunk_length: Tensor
    position: Tensor
    """From the start of the whole sequence."""
    in_tail: Tensor
    """Whether the token is padding after the last sequence. Its other numbers then mean nothing."""


def locate(starts: Tensor, tokens: int, ranks: int = 1, rank: int | Tensor = 0) -> Places:
    """Place the `tokens` that `rank` holds. `starts` bounds the whole sequences, with their padding.

    With a column of ranks, `position` has a row for each.
    """
    local_starts = starts.long() // ranks
    token = torch.arange(tokens, device=starts.device)
    sequence = torch.searchsorted(local_starts[1:-1], token, right=True)
    offset, chunk_length = token - local_starts[sequence], local_starts.diff()[sequence] // 2
    position = offset
    if ranks > 1:
        position = offset + chunk_length * torch.where(offset < chunk_length, rank, 2 * ranks - 2 - rank)
    return Places(sequence, offset, chunk_length, position, token >= local_starts[-1])


def positions_by_rank(starts: Tensor, tokens: int, ranks: int) -> Tensor:
    """For the tokens of all ranks, laid end to end, each one's index in the uncut batch."""
    rank = torch.arange(ranks, device=starts.device)[:, None]
    places = locate(starts, tokens, ranks, rank)
    dealt_in_turn = torch.arange(tokens, device=starts.device) * ranks + rank
    return torch.where(places.in_tail, dealt_in_turn, starts[places.sequence] + places.position).flatten()
