"""Read weights that are stored in FP8 with a scale for each block, as DeepSeek-V3 is published.

transformers' own reader takes the block's size from the number of scales. That is wrong where the last block
is short, as in DeepSeek-V3's projection of 576 rows.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import DirgeoError
from .model_files import COMPILED, mapped_tensors

_SCALES = "_scale_inv"
_OF_ACTIVATIONS = (".activation_scale", ".input_scale")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a mapped file. It takes no memory until it is read."""

    values: Tensor
    dtype: torch.dtype
    """The dtype that `read` returns."""
    scales: Tensor | None = None
    block: tuple[int, int] = (0, 0)
    first_row: int = 0
    """Where `values` begin among the rows that `scales` cover."""

    def expert(self, index: int) -> "StoredTensor":
        return replace(
            self, values=self.values[index], scales=None if self.scales is None else self.scales[index]
        )

    def chunks(self, count: int) -> list["StoredTensor"]:
        parts = self.values.chunk(count)
        return [replace(self, values=x, first_row=index * len(parts[0])) for index, x in enumerate(parts)]

    def read(self) -> Tensor:
        if self.scales is None:
            return self.values
        rows = (torch.arange(self.values.size(-2)) + self.first_row) // self.block[0]
        columns = torch.arange(self.values.size(-1)) // self.block[1]
        return self.values.float().mul_(self.scales.float()[..., rows, :][..., columns]).to(self.dtype)


def stored_tensors(source: str | Path, config: Any) -> dict[str, StoredTensor]:
    """Return a model's tensors by their own names, each FP8 weight joined with its scales."""
    block = block_size(source, config)
    found = {name.replace(COMPILED, ""): x for name, x in mapped_tensors(source).items() if x.numel()}
    if block is None:
        return {name: StoredTensor(x, x.dtype) for name, x in found.items()}
    scales = {name: found.pop(name + _SCALES) for name in list(found) if name + _SCALES in found}
    found = {name: x for name, x in found.items() if not name.endswith(_OF_ACTIVATIONS)}
    # The largest unquantized tensor is the embedding, which has the dtype that the model was trained in.
    wide = max((x for x in found.values() if x.element_size() > 1), key=torch.numel, default=torch.empty(0))
    tensors = {name: StoredTensor(x, x.dtype) for name, x in found.items()}
    for name, grid in scales.items():
        shape = found[name].shape
        blocks = (-(-size // step) for size, step in zip(shape[-2:], block, strict=False))
        wanted = (*shape[:-2], *blocks)
        if grid.shape != wanted or not (grid.is_floating_point() and found[name].is_floating_point()):
            raise DirgeoError(
                f"{name}{_SCALES} in {source} is {grid.dtype} of shape {tuple(grid.shape)}, but blocks of "
                f"{block} need floats of shape {wanted}. Check weight_block_size in config.json."
            )
        tensors[name] = StoredTensor(found[name], wide.dtype, grid, block)
    return tensors


def block_size(source: str | Path, config: Any) -> tuple[int, int] | None:
    """Return the rows and columns of a block, or None for a model that is not quantized."""
    if not (stated := getattr(config, "quantization_config", None)):
        return None
    match stated.get("quant_method"), stated.get("weight_block_size", (128, 128)):
        case "fp8", [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise DirgeoError(
        f"{source} is quantized, and dirgeo imports only block-wise FP8. Import the unquantized model."
    )
