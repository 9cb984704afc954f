"""Count the bytes that each edit adds to a forward and backward pass of a layer on Transformer Engine (TE).

Every torch operator, every Triton launch, and TE's rotary and norm kernels are counted from their real
tensors, so copies that autograd or `contiguous` make are in it. The Triton kernels are not run. The rotary
angles are left out, since a batch shares them and they stay in the cache. See `te_layer` for how to run it
without a GPU.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_ext import Edit
from megatron_ext.geometry import dispatch
from megatron_ext.geometry.triton import operators, qkv_passes

from .te_layer import EDITS, HEAD_DIM, MODELS, Layer, Model, build, markdown_table

aten = torch.ops.aten
MOVE_NOTHING = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, aten.set_}
PASSES_OVER = {
    "add_own_grads": {"d_query": 2, "d_key": 2, "d_value": 2, "lent": 0, "value": 0},
    "factor": {"lent": 0},
    "join": {"lent": 0, "value": 0, "d_output": 2},  # with `d_output`, it reads as much again from `lent`
}
"""How often a kernel goes over an argument, where not once. 0 is for rows whose `v·v` is clamped."""
TE_KERNELS = [
    *(f"fused_{rope}_{way}" for rope in ("rope", "qkv_rope") for way in ("forward", "backward")),
    *("rmsnorm_fwd", "rmsnorm_bwd"),
]
H100_BYTES_PER_SECOND, H100_OPERATIONS_PER_SECOND, CONTEXT = 2.7e12, 400e12, 2048


class Traffic(NamedTuple):
    """In W, the size of the layer's queries."""

    rows: float
    """Tensors in 16 bits with a vector for each head and token."""
    scalars: float
    """All others: a few numbers for each head and token, and the partial sums of a norm's gradient."""


class Counter(TorchDispatchMode):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer, self.rows, self.scalars, self.in_kernel = layer, 0, 0, False

    def add(self, tensors: Any, times: int = 1) -> None:
        angles = self.layer.angles
        for x in tree_leaves(tensors):
            if not isinstance(x, Tensor) or (angles is not None and x.data_ptr() == angles.data_ptr()):
                continue
            if x.dtype == torch.bfloat16 and x.nbytes * HEAD_DIM > self.layer.unit:
                self.rows += times * x.nbytes
            else:
                self.scalars += times * x.nbytes

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not (self.in_kernel or function.is_view or function.overloadpacket in MOVE_NOTHING):
            self.add((args[1:] if function.overloadpacket is aten.copy_ else args, kwargs, result))
        return result

    def launch(self, kernel: Any, heads: Tensor, groups: Tensor, program: object, *arguments: object) -> None:
        for name, tensor in zip(kernel.arg_names[1:], arguments, strict=True):
            self.add(tensor, PASSES_OVER.get(kernel.fn.__name__, {}).get(name, 1))

    def as_one_pass(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Count a kernel of TE's by its arguments and results, whatever a stand-in does inside."""

        def run(*arguments: Any) -> Any:
            with mock.patch.object(self, "in_kernel", True):
                result = kernel(*arguments)
            self.add((arguments, result))
            return result

        return run


@contextlib.contextmanager
def megatrons_kernels(record: Callable[[Any], None]) -> Iterator[None]:
    """Give `record` the tensors of each launch of Megatron's fused QK-norm, and run nothing."""
    from megatron.core.fusions import fused_qkv_qknorm_rope as module

    def launcher(run: Callable[..., None]) -> mock.MagicMock:
        return mock.MagicMock(**{"__getitem__.return_value": run})

    whole = launcher(lambda *tensors, **constants: record(tensors))
    without_values = launcher(lambda qkv, *tensors, HN, **constants: record((qkv[..., :-HN], tensors)))
    with mock.patch.multiple(
        module,
        _qkv_qknorm_rope_fwd_kernel=whole,
        _qkv_qknorm_rope_bwd_kernel=without_values,
        _norm_weight_grad_reduce_kernel=whole,
        _num_sms=lambda device: 1,
        BWD_TOKENS=8,  # what it picks for a batch of real size
    ):
        yield


@contextlib.contextmanager
def counting(layer: Layer) -> Iterator[Counter]:
    counter = Counter(layer)
    with contextlib.ExitStack() as stack:
        for module in (operators, qkv_passes):
            stack.enter_context(mock.patch.object(module, "launch", counter.launch))
        for module in [
            module for name, module in sys.modules.items() if name.startswith("transformer_engine")
        ]:
            for name in vars(module).keys() & TE_KERNELS:
                stack.enter_context(
                    mock.patch.object(module, name, counter.as_one_pass(getattr(module, name)))
                )
        stack.enter_context(mock.patch.object(dispatch, "_on_recent_gpu", lambda tensor: True))
        stack.enter_context(megatrons_kernels(counter.add))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield stack.enter_context(counter)


def moved(model: Model, edit: Edit | None) -> Traffic:
    layer = build(model, edit)
    with counting(layer):
        incoming = torch.ones_like(layer.forward())  # the first call also fills TE's caches
    with counting(layer) as counter:
        layer.forward().backward(incoming)
    return Traffic(counter.rows / layer.unit, counter.scalars / layer.unit)


@cache
def added(model: Model, edit: Edit) -> Traffic:
    """Beyond stock Megatron's layer, which has no edit and the plain path."""
    if reason := dispatch._why_not_loaded:
        sys.exit(f"This counts the launches of the Triton kernels, but {reason}.")
    ours, stock = moved(model, edit), _stock(replace(model, path="plain"))
    return Traffic(ours.rows - stock.rows, ours.scalars - stock.scalars)


@cache
def _stock(model: Model) -> Traffic:
    return moved(model, None)


def share_of_a_step(size: float, width: int) -> float:
    operations = 72 * width**2 + 6 * CONTEXT * width
    seconds = size * width * torch.bfloat16.itemsize / H100_BYTES_PER_SECOND
    return seconds / (operations / H100_OPERATIONS_PER_SECOND)


def table() -> str:
    """Each cell is against stock Megatron, and then against `none` on the same path."""
    cells: dict[str, dict[str, str]] = {}
    for path in ("fused", "megatron-fused", "plain"):
        for title, edit in EDITS.items():
            row = cells[f"`{path}`: {title}"] = {}
            for name in (
                "Multi-head",
                "Groups of 4",
                "Multi-head, QK-norm",
                "Groups of 4, QK-norm",
                "Packed",
            ):
                model = replace(MODELS[name], path=path)
                is_refused = path == "megatron-fused" and model.packed
                row[name] = "Refused" if is_refused else "{:.2f} / {:.2f}".format(*_both(model, edit))
            shares = (share_of_a_step(size, 2048) for size in _both(Model(path=path), edit))
            row["Predicted share of a 1.4B step"] = "{:.1%} / {:.1%}".format(*shares)
    return markdown_table("Added, in W", cells)


def _both(model: Model, edit: Edit) -> tuple[float, float]:
    against_stock = sum(added(model, edit))
    return against_stock, against_stock - sum(added(model, Edit("none")))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        found = table()
    print(found)


if __name__ == "__main__":
    main()
