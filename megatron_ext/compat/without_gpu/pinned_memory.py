"""Keep llmcompressor's AWQ from pinning memory, which torch refuses without an accelerator.

Pinning only speeds up the copy to a device, so without one it can be left out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

from ..patching import require_version


@contextmanager
def unpinned_without_accelerator() -> Iterator[None]:
    if torch.accelerator.is_available():
        yield
        return
    require_version("llmcompressor", "0.15")
    with patch("llmcompressor.pipelines.cache.IntermediatesCache.pin_memory", lambda *args: None):
        yield
