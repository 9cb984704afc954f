"""Define what both sides of a verification share: its tokens, its limit and the files between them.

A model is compared in stages, so that only one layer is ever in memory. Megatron goes first, and leaves a
file for each stage.
"""

from pathlib import Path

import torch
from torch import Tensor

from ...families.common.architecture import Architecture

SEQUENCES, LENGTH = 3, 64
LONGEST_WINDOW = 8192
TOLERANCE = 1e-4
EMBEDDING, HEAD = "embedding", "head"


class DivergenceError(Exception):
    def __init__(self, place: str, detail: str) -> None:
        super().__init__(f"The two models first diverge in {place}: {detail}.")


def stage_file(folder: Path, stage: int | str) -> Path:
    """Return the file of a layer, of `EMBEDDING` or of `HEAD`."""
    return folder / f"{stage}.safetensors"


def reaches_past_window(model: Architecture) -> bool:
    return model.window_size is not None and model.window_size <= LONGEST_WINDOW


def random_tokens(model: Architecture) -> Tensor:
    """Draw the sequences. With a window, each of the last `LENGTH` tokens sees a full window."""
    length = LENGTH + (model.window_size or 0) * reaches_past_window(model)
    if model.position_embedding_type == "learned_absolute":
        length = min(length, model.max_position_embeddings)
    shape = (SEQUENCES if length <= 4 * LENGTH else 1, length)
    return torch.randint(model.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def relative_errors(expected: Tensor, actual: Tensor) -> Tensor:
    """Measure each vector's error against its own size, so that one huge activation hides no other."""
    size = expected.abs().amax(-1).clamp_min(torch.finfo(expected.dtype).tiny)
    return ((expected - actual).abs().amax(-1) / size).nan_to_num(nan=torch.inf)
