"""Repeat a launch without Triton's search for the compiled kernel.

On every call Triton inspects each argument, to find the kernel that was compiled for such arguments. That
is most of a launch's time on the host, and a model repeats the same few launches in every layer and step.

Only two things are asked of Triton: that a launch returns its compiled kernel, and that
`compiled[grid](*arguments)` runs that kernel, taking an address in place of a tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

ALIGNMENT = 16
"""Triton compiles a separate kernel for an address that is a multiple of this many bytes."""
MAX_LAUNCHES = 1024
"""The size of the cache.

Packed batches can bring a new token count, and so new launches, with every microbatch.
"""


class KnownLaunch(NamedTuple):
    """A compiled kernel with its grid, and all that was derived from the arguments. It holds no tensor."""

    run: Callable[..., None]
    tiling: tuple[Any, ...]
    layouts: Sequence[tuple[Any, ...] | None]
    """For each tensor, the fields of its `View` that follow the data. None for any other argument."""

    def repeat(self, arguments: Sequence[Any]) -> None:
        """Launch on the current stream. The arguments must have the same `describe` as the first time."""
        values = [
            x if layout is None else (x.data_ptr(), *layout)
            for x, layout in zip(arguments, self.layouts, strict=True)
        ]
        self.run(self.tiling, *values)


known: dict[Hashable, KnownLaunch] = {}


def describe(arguments: Sequence[object]) -> list[Hashable]:
    """Everything about the arguments that can decide which kernel runs, or what it is told about a tensor.

    Sizes and numbers count by value, so this need not know which of them Triton treats alike.
    """
    return [
        (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % ALIGNMENT)
        if isinstance(x, Tensor)
        else (type(x), x)  # 1, 1.0 and True are equal to Python, but not to Triton
        for x in arguments
    ]


def remember(key: Hashable, launch: KnownLaunch) -> None:
    if len(known) >= MAX_LAUNCHES:
        known.clear()  # Triton keeps the compiled kernels, so each entry comes back for one ordinary launch
    known[key] = launch
