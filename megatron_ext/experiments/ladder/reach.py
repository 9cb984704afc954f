"""Define the run that a ladder forecasts, and find the sizes that a ladder needs to reach it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ...errors import DirgeoError

FEWEST_SIZES = 3
NARROWEST_SPAN = 3
"""To show a trend, the largest size needs this many times the compute of the smallest size."""
FURTHEST_REACH = 100
"""No forecast is given beyond this multiple of the largest size's compute."""
STEP = 4
"""The usual factor in compute between two sizes."""
_LONGEST_STEP = 10
_SPARE = 1.25  # since a size's flags never give exactly the proposed compute
_UNITS = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


@dataclass(frozen=True)
class Target:
    """The run to forecast: its FLOPs, or a multiple of the largest size's FLOPs."""

    amount: float = 10
    is_multiple: bool = True
    parameters: float | None = None
    """Known only if the target was given as parameters and tokens."""

    @classmethod
    def parse(cls, text: str) -> "Target":
        number = r"(\d+\.?\d*(?:E\+?\d\d?)?)([KMBT]?)"
        if found := re.fullmatch(rf"{number}(?:(X)|:{number})?", text.upper()):
            amount = float(found[1]) * _UNITS[found[2]]
            parameters = amount if found[4] else None
            amount *= 6 * float(found[4]) * _UNITS[found[5]] if found[4] else 1
            if amount > (0 if found[3] else 1e12):  # 7B alone is not a number of FLOPs
                return cls(amount, bool(found[3]), parameters)
        raise DirgeoError(
            f"--target {text} is not valid. Pass PARAMETERS:TOKENS (7B:140B), FLOPs (6e21), or a multiple "
            "of the largest size's compute (10x)."
        )

    def compute(self, largest: float) -> float:
        return self.amount * largest if self.is_multiple else self.amount


class Shortfall(Enum):
    """Why a ladder cannot forecast a target. It depends only on the sizes' compute, not on their losses."""

    FEW_SIZES = auto()
    NARROW_SPAN = auto()
    TOO_FAR = auto()
    TOO_SMALL = auto()


def shortfall(computes: Sequence[float], target: float) -> Shortfall | None:
    if target > FURTHEST_REACH * max(computes):
        return Shortfall.TOO_FAR
    if len(computes) < FEWEST_SIZES:
        return Shortfall.FEW_SIZES
    if max(computes) < NARROWEST_SPAN * min(computes):
        return Shortfall.NARROW_SPAN
    return Shortfall.TOO_SMALL if target < min(computes) else None


def sizes_to_add(computes: Sequence[float], target: float) -> list[float]:
    """Return the compute of each size that a ladder must add to reach the target, the smallest first."""
    largest, added = max(computes), []
    if target > FURTHEST_REACH * largest:
        factor = max(_SPARE * target / FURTHEST_REACH / largest, 2)
        count = math.ceil(math.log(factor, _LONGEST_STEP))
        added = [largest * factor ** (step / count) for step in range(1, count + 1)]
    # Smaller sizes are the cheapest way to have enough of them, and far enough apart.
    while shortfall([*computes, *added], target):
        added.insert(0, min(*computes, *added, target * STEP / _SPARE) / STEP)
    return added
