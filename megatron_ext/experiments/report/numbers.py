"""Write numbers, intervals and lists as a report shows them."""

import math
from collections.abc import Iterable, Sequence

from ..comparison.paired import Paired
from ..ladder.scaling import Interval

_MOST_SHOWN = 8


def listing(items: Iterable[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def first_few(items: Sequence[str], separator: str = ", ") -> str:
    if len(items) <= _MOST_SHOWN:
        return separator.join(items)
    return f"{separator.join(items[:_MOST_SHOWN])}{separator}and {len(items) - _MOST_SHOWN} more"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def with_margin(paired: Paired, style: str, offset: float = 0) -> str:
    margin = "" if paired.margin is None else f" ± {paired.margin:{style.lstrip('+')}}"
    return f"{paired.mean + offset:{style}}{margin}"


def with_bounds(interval: Interval, style: str = ".2f") -> str:
    return f"{interval.value:{style}} ({interval.low:{style}} to {interval.high:{style}})"


def loss_style(paired: Paired) -> str:
    """Return a format with enough digits to show a small change."""
    return "+.3f" if max(abs(paired.mean), paired.margin or 0) >= 0.01 else "+.4f"


def rounded(value: float) -> str:
    """Write two significant digits, or a larger number in full."""
    digits = 1 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{round(value, digits):,g}" if digits > 0 else f"{value:,.0f}"


def short_count(value: float) -> str:
    """Write 1,230,000 as 1.23M."""
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if value >= size:
            return f"{value / size:.3g}{unit}" if value < 999 * size else f"{value / size:,.0f}{unit}"
    return f"{value:.0f}"


def device_time(hours: float, device: str = "GPU") -> str:
    return f"{rounded(hours)} {device}-hours" if hours >= 0.1 else f"{rounded(hours * 60)} {device}-minutes"
