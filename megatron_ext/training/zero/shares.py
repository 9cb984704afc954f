"""Find where DeepSpeed keeps this rank's share of each parameter and of its Adam state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter


class Share(NamedTuple):
    parameter: Parameter
    start: int
    """The index of the share's first element in the flattened parameter."""
    length: int
    master: Tensor
    """The fp32 buffer that Adam steps on, which many parameters share."""
    offset: int
    """The index of the share's first element in `master`."""

    def within(self, buffer: Tensor) -> Tensor:
        """The share's part of `master`, or of one of its Adam moments."""
        return buffer.narrow(0, self.offset, self.length)

    def weights(self, rank: int) -> Tensor:
        """The share's part of the weights that the model computes with."""
        if is_partitioned(self.parameter):
            return own_weights(self.parameter, rank)[1]
        return self.parameter.detach().view(-1).narrow(0, self.start, self.length)


def is_partitioned(parameter: Parameter) -> bool:
    """Return whether ZeRO-3 has partitioned the parameter, which leaves an empty tensor in its place."""
    return hasattr(parameter, "ds_tensor")


def whole_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


def own_weights(parameter: Any, rank: int) -> tuple[int, Tensor]:
    """Return where this rank's slice of a partitioned parameter starts, and the slice without its padding."""
    start = rank * parameter.ds_tensor.ds_numel
    return start, parameter.ds_tensor[: max(0, parameter.ds_numel - start)]


def masters(zero: Any) -> list[Tensor]:
    if hasattr(zero, "fp32_partitioned_groups_flat"):
        return zero.fp32_partitioned_groups_flat
    return [group["params"][0] for group in zero.optimizer.param_groups]


def shares(zero: Any, parameters: Iterator[Parameter], rank: int, ranks: int) -> Iterator[Share]:
    if hasattr(zero, "fp32_partitioned_groups_flat"):
        return _shares_of_stage_3(zero, parameters, rank)
    return _shares_of_flat_groups(zero, rank, ranks)


def _shares_of_stage_3(zero: Any, parameters: Iterator[Parameter], rank: int) -> Iterator[Share]:
    for parameter in (each for each in parameters if each.requires_grad):
        index, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
        start, run = own_weights(parameter, rank)
        yield Share(parameter, start, run.numel(), masters(zero)[index], offset)


def _shares_of_flat_groups(zero: Any, rank: int, ranks: int) -> Iterator[Share]:
    """Find the shares under stages 1 and 2, from each parameter's offset in its group's flat buffer.

    Each parameter is a view of that buffer, and the ranks own equal parts of the buffer. DeepSpeed's own map
    of the shares assumes the group's order, and "round_robin_gradients" changes that order.
    """
    kind = "bf16" if hasattr(zero, "bf16_groups") else "bit16"
    groups, buffers = getattr(zero, f"{kind}_groups"), getattr(zero, f"{kind}_groups_flat")
    for group, flat, master in zip(groups, buffers, masters(zero), strict=True):
        size = flat.numel() // ranks
        for parameter in group:
            first = parameter.storage_offset() - flat.storage_offset() - rank * size
            begin, end = max(first, 0), min(first + parameter.numel(), size)
            if begin < end:
                yield Share(parameter, begin - first, end - begin, master, begin)
