"""Let llmcompressor run without a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..patching import patched, require_version


@contextmanager
def unpinned_without_accelerator() -> Iterator[None]:
    """Keep llmcompressor's AWQ from pinning memory, which only speeds up the copy to a device.

    Upstream: it always pins, and torch refuses that without an accelerator.
    """
    if torch.accelerator.is_available():
        yield
        return
    require_version("llmcompressor", "0.15")
    from llmcompressor.pipelines.cache import IntermediatesCache

    with patched(IntermediatesCache, pin_memory=lambda *args: None):
        yield
