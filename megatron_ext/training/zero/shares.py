"""Find where DeepSpeed keeps this rank's share of each parameter and of its Adam state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter


class Share(NamedTuple):
    parameter: Parameter
    start: int
    """Its first element, in the flattened parameter."""
    length: int
    master: Tensor
    """The fp32 buffer that Adam steps on, which many parameters share."""
    offset: int
    """Its first element, in that buffer."""

    def within(self, buffer: Tensor) -> Tensor:
        """The share's part of `master`, or of one of its Adam moments."""
        return buffer.narrow(0, self.offset, self.length)

    def weights(self, rank: int) -> Tensor:
        """The same elements, as the model computes with them."""
        if is_partitioned(self.parameter):
            return own_weights(self.parameter, rank)[1]
        return self.parameter.detach().view(-1).narrow(0, self.start, self.length)


def is_partitioned(parameter: Parameter) -> bool:
    """Stage 3 leaves an empty tensor in each parameter's place."""
    return hasattr(parameter, "ds_tensor")


def whole_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


def own_weights(parameter: Any, rank: int) -> tuple[int, Tensor]:
    """Where this rank's run of a partitioned parameter starts, and the run without its padding."""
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
    """Each parameter is a view of its group's flat buffer, which the ranks share out in equal parts.

    DeepSpeed's own map of the shares assumes the group's order, and "round_robin_gradients" changes that.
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
