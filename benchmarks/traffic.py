"""Count the bytes that each edit adds to a forward and backward pass of a layer on Transformer Engine.

Every torch operator and every launch of our kernels is counted from its real tensors, so copies that autograd
or `contiguous` make are in it. The kernels are not run. See `te_layer` for how to run it without a GPU.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_ext import Edit
from megatron_ext.geometry import dispatch
from megatron_ext.geometry.triton import operators

from .te_layer import EDITS, HEAD_DIM, MODELS, Model, build, markdown_table

aten = torch.ops.aten
MOVE_NOTHING = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, aten.set_}
READ_AND_WRITTEN = {"d_query", "d_key", "d_value"}
ONLY_WHERE_CLAMPED = {"lent", "value"}
"""Arguments of `add_own_grads` that it touches only in rows whose value is shorter than 1e-6."""
H100_BYTES_PER_SECOND, H100_OPERATIONS_PER_SECOND, CONTEXT = 2.7e12, 400e12, 2048


class Traffic(NamedTuple):
    """In W, the size of the layer's queries."""

    rows: float
    """Tensors with a vector for each head and token."""
    scalars: float
    """Those with one number for each, or fewer."""


class Counter(TorchDispatchMode):
    def __init__(self, unit: int) -> None:
        super().__init__()
        self.unit, self.rows, self.scalars = unit, 0, 0

    def add(self, tensor: Tensor, times: int = 1) -> None:
        if tensor.numel() * HEAD_DIM * torch.bfloat16.itemsize > self.unit:
            self.rows += times * tensor.nbytes
        else:
            self.scalars += times * tensor.nbytes

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or function.overloadpacket in MOVE_NOTHING):
            read = args[1:] if function.overloadpacket is aten.copy_ else args
            for tensor in tree_leaves((read, kwargs, result)):
                if isinstance(tensor, Tensor):
                    self.add(tensor)
        return result

    def launch(
        self, kernel: Any, heads: Tensor, groups: Tensor, whole_tokens: bool, *arguments: object
    ) -> None:
        for name, tensor in zip(kernel.arg_names[1:], arguments, strict=True):
            if isinstance(tensor, Tensor) and name not in ONLY_WHERE_CLAMPED:
                self.add(tensor, 2 if name in READ_AND_WRITTEN else 1)


@contextlib.contextmanager
def counting(unit: int) -> Iterator[Counter]:
    counter = Counter(unit)
    with (
        mock.patch.object(operators, "launch", counter.launch),
        mock.patch.object(dispatch, "_on_recent_gpu", lambda tensor: True),
        torch.compiler.set_stance("force_eager"),
        counter,
    ):
        yield counter


def moved(model: Model, edit: Edit) -> Traffic:
    layer = build(model, edit)
    incoming = torch.ones_like(layer.forward())  # the first call also fills TE's caches
    with counting(layer.unit) as counter:
        layer.forward().backward(incoming)
    return Traffic(counter.rows / layer.unit, counter.scalars / layer.unit)


def added() -> dict[str, dict[str, Traffic]]:
    """By edit and model, beyond the same layer with no edit."""
    if reason := dispatch._why_not_loaded:
        sys.exit(f"This counts the launches of the Triton kernels, but {reason}.")
    found: dict[str, dict[str, Traffic]] = {title: {} for title in EDITS}
    for name, model in MODELS.items():
        baseline = moved(model, Edit("none"))
        for title, edit in EDITS.items():
            rows, scalars = moved(model, edit)
            found[title][name] = Traffic(rows - baseline.rows, scalars - baseline.scalars)
    return found


def share_of_a_step(traffic: Traffic, width: int) -> float:
    operations = 72 * width**2 + 6 * CONTEXT * width
    seconds = sum(traffic) * width * torch.bfloat16.itemsize / H100_BYTES_PER_SECOND
    return seconds / (operations / H100_OPERATIONS_PER_SECOND)


def table(found: dict[str, dict[str, Traffic]]) -> str:
    cells = {}
    for title, row in found.items():
        cells[title] = {name: f"{rows:g} + {scalars:.2f}" for name, (rows, scalars) in row.items()}
        shares = (f"{share_of_a_step(row['Multi-head'], width):.1%}" for width in (2048, 2560))
        cells[title]["Estimated share of a step, 1.4B / 2.7B"] = " / ".join(shares)
    return markdown_table("Added, in W", cells)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        found = added()
    print(table(found))


if __name__ == "__main__":
    main()
