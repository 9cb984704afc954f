"""Measurements of an update against its reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .projection import MIN_SQUARED_NORM
from .torch_passes import widen

MAX_RATIO = 1e3


@dataclass(frozen=True)
class Parts:
    """The lengths of an update's two parts, one of each a token."""

    parallel: Tensor
    perp: Tensor

    def ratio(self) -> tuple[Tensor, Tensor]:
        """The parallel ratio, and where it counts toward a mean; it is 0 elsewhere.

        An update with no perpendicular part has no ratio. That is common: a sequence's first token sees only
        itself, so attention returns its own value, and the quotient would be one of rounding errors.
        """
        counted = self.parallel < MAX_RATIO * self.perp
        return torch.where(counted, self.parallel / self.perp, 0.0), counted


def split(update: Tensor, reference: Tensor) -> Parts:
    """Split along the last dimension; the others broadcast."""
    y, r = widen(update), widen(reference)
    length = torch.linalg.vector_norm(r, dim=-1, keepdim=True)
    alpha = (y * r).sum(-1, keepdim=True) / length.square().clamp_min(MIN_SQUARED_NORM)
    perp = torch.linalg.vector_norm(torch.addcmul(y, r, alpha, value=-1), dim=-1)
    return Parts((alpha.abs() * length).squeeze(-1), perp)
