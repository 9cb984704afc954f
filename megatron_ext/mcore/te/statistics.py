"""Read the log-sum-exp from the tensors that Transformer Engine's fused attention saves.

It is the only fp32 tensor among them, apart from any sinks, which are saved after it. The log-sum-exp
includes the sinks. Its layout depends on what saved it:

| Saved by              | Dense                       | Packed                            |
|-----------------------|-----------------------------|-----------------------------------|
| One kernel call       | `[batch, heads, tokens, 1]` | `[tokens, heads, 1]`              |
| The ring, merged      | `[batch, heads, tokens]`    | `[heads, tokens]`                 |
| all_gather, two calls | One tensor for each chunk   | Two tensors, each valid in a half |

Some GPUs and cuDNN releases use the dense layout for packed batches too, with a row for each sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import DirgeoError
from ...geometry.token_places import locate


@dataclass(frozen=True)
class Statistics:
    """What is needed to read one call's statistics. It must not hold the query, which would stay alive."""

    shape: torch.Size
    """The query's shape, without its last dimension."""
    bounds: Tensor | None = None
    """The cumulative lengths of the real tokens. None where a batch is neither packed nor padded."""
    starts: Tensor | None = None
    """The same with the padding between sequences. None unless the batch is packed."""
    comm_type: str | None = None
    ranks: int = 1
    rank: int = 0
    has_sinks: bool = False

    def read_lse(self, saved: Sequence[Tensor]) -> Tensor:
        """Return the log-sum-exp as `[..., heads]`.

        Padding gets +inf, because its statistics are uninitialised memory.
        """
        found = [x for x in saved if x.dtype == torch.float32]
        if self.has_sinks:
            found[1:] = [x for x in found[1:] if x.shape != (1, self.shape[-1], 1, 1)]
        if len(found) == (2 if self.comm_type == "all_gather" else 1):
            parts = [self._without_quirks(x) for x in found]
            lse = self._dense(parts) if self.starts is None else self._packed(parts, self.starts)
            if lse.shape == self.shape:
                return lse
        raise DirgeoError(
            "value-exclude-self cannot find the log-sum-exp among the tensors that this Transformer "
            f"Engine's attention saves. Its fp32 tensors have the shapes {[tuple(x.shape) for x in found]}. "
            "Upgrade dirgeo, or use value-full."
        )

    def dense_padding(self) -> Tensor | None:
        """`[tokens, batch, 1]`, True for padding. None if the batch is packed, or has none."""
        if self.bounds is None or self.starts is not None:
            return None
        token = torch.arange(self.shape[0], device=self.bounds.device)
        return (token[:, None] >= self.bounds[: self.shape[1] + 1].diff())[..., None]

    def _without_quirks(self, statistics: Tensor) -> Tensor:
        """Return the statistics as `[batch, heads, tokens]` or `[tokens, heads]`."""
        if self.comm_type != "p2p":
            return statistics.squeeze(-1)
        return statistics.T if statistics.dim() == 2 else statistics

    def _dense(self, parts: list[Tensor]) -> Tensor:
        lse = (parts[0] if len(parts) == 1 else torch.cat(parts, 2)).permute(2, 0, 1)
        padding = self.dense_padding()
        return lse if padding is None else lse.masked_fill(padding, torch.inf)

    def _packed(self, parts: list[Tensor], starts: Tensor) -> Tensor:
        assert self.bounds is not None
        places = locate(starts, self.shape[0], self.ranks, self.rank)
        padding = places.in_tail | (places.position >= self.bounds.diff()[places.sequence])

        def by_token(part: Tensor, offset: Tensor) -> Tensor:
            if part.dim() == 2:
                return part[: self.shape[0]]
            return part[places.sequence, :, offset.clamp(0, part.size(2) - 1)]

        lse = by_token(parts[0], places.offset)
        if len(parts) == 2:
            in_second = places.offset - places.chunk_length
            lse = torch.where(in_second[:, None] < 0, lse, by_token(parts[1], in_second))
        return lse.masked_fill(padding[:, None], torch.inf)
