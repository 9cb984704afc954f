"""Find the weights that a module reads without calling the module that owns them.

A sharded optimizer gathers a weight, or waits for its gather, only in a hook on the owner's call.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from megatron.core import utils
from torch.nn import Module, Parameter

_GIVEN_TO_KERNELS = ("conv1d", "out_norm", "norm")


class Borrowing(NamedTuple):
    borrower: Module
    first_step: Module
    """It is called before the weights are read. A layer does not always call the borrower itself."""
    weights: list[Parameter]


def borrowings(model: Any) -> Iterator[Borrowing]:
    for module in model.modules():
        if hasattr(module, "in_proj") and hasattr(module, "A_log"):  # a delta net's mixer, or Mamba's
            owners = [child for name, child in module.named_children() if name in _GIVEN_TO_KERNELS]
            yield Borrowing(
                module, module.in_proj, [weight for owner in owners for weight in owner.parameters()]
            )
        gate = getattr(getattr(module, "shared_experts", None), "gate_weight", None)
        if gate is not None and module.config.moe_shared_expert_overlap:
            yield Borrowing(module, module.router, [gate])


def await_borrowed_weights(model: Any) -> None:
    """Make each module wait until the weights that it borrows are gathered.

    Under --overlap-param-gather, the weights would otherwise be read while their gather still writes them.
    """
    if hasattr(utils, "ensure_params_ready"):  # older releases of Megatron lack it
        for each in borrowings(model):
            weights = [*each.borrower.parameters(recurse=False), *each.weights]
            each.first_step.register_forward_pre_hook(partial(_wait, weights))


def _wait(weights: list[Parameter], *_: Any) -> None:
    utils.ensure_params_ready(weights)
