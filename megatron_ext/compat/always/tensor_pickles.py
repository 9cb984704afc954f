"""Keep pickled tensors readable after Megatron is imported.

torch pickles a storage in its legacy format. Megatron replaces the reader with one that takes weights only,
and under that limit recent releases of torch refuse the legacy format. So whatever sends a tensor through
pickle crashes, often at the first save or resume: fp16's loss scale, FP8's scaling history,
--data-parallel-random-init and --ckpt-fully-parallel-load.

Here storages are pickled in the zip format, which both readers take. Putting torch's own reader back would
let a checkpoint's index run code, since Megatron's allow-list admits it by name.
"""

import io
import pickle
from typing import Any

import megatron.core  # noqa: F401  (it replaces the reader)
import torch

from ..patching import patch


def install() -> None:
    try:
        pickle.loads(pickle.dumps(torch.zeros(1)))
    except pickle.UnpicklingError:
        for kind in (torch.storage.TypedStorage, torch.storage._StorageBase):
            patch(kind, __reduce__=_as_zip)


def _as_zip(storage: Any) -> tuple[Any, ...]:
    torch.save(storage, archive := io.BytesIO())
    return torch.storage._load_from_bytes, (archive.getvalue(),)
