"""Measure the parallel and perpendicular parts of an update."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .projection import MIN_SQUARED_NORM
from .torch_passes import widen

MAX_RATIO = 100.0
"""The ratio at which a token's weight is 0. Rounding to bf16 alone gives a parallel update about 600."""
MIN_LENGTH = 1e-4
"""The update's length, relative to its reference, at which a token's weight is 0.

Rounding in fp32 alone leaves about 1e-7 of a removed update.
"""


@dataclass(frozen=True)
class Parts:
    """The lengths of an update's two parts and of its reference, one of each per token."""

    parallel: Tensor
    perp: Tensor
    reference: Tensor

    def ratio(self) -> tuple[Tensor, Tensor]:
        """The parallel ratio, and each token's weight in a mean. Where the weight is 0, so is the ratio.

        Most tokens weigh 1. Two kinds weigh 0, because their ratio would measure only rounding errors:

        - The update has no perpendicular part. Attention returns the token's own value where the token sees
          only itself, as a document's first token does, or attends to little else.
        - There is no update. That is what `value-full` leaves of the same token's attention output.

        The weight falls linearly near each limit, so that rounding cannot make the mean jump.
        """
        ratio = self.parallel / self.perp
        length = torch.hypot(self.parallel, self.perp) / self.reference
        weight = (2 - 2 * ratio / MAX_RATIO).clamp(0, 1) * (length / MIN_LENGTH - 1).clamp(0, 1)
        weight = weight.nan_to_num(0.0)
        return torch.where(weight > 0, ratio, 0.0), weight


def split(update: Tensor, reference: Tensor) -> Parts:
    """Split along the last dimension; the others broadcast."""
    y, r = widen(update), widen(reference)
    length = torch.linalg.vector_norm(r, dim=-1, keepdim=True)
    alpha = (y * r).sum(-1, keepdim=True) / length.square().clamp_min(MIN_SQUARED_NORM)
    perp = torch.linalg.vector_norm(torch.addcmul(y, r, alpha, value=-1), dim=-1)
    return Parts((alpha.abs() * length).squeeze(-1), perp, length.squeeze(-1))
