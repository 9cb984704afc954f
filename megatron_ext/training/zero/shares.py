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


def shares(zero: Any, parameters: Iterator[Parameter], rank: int) -> Iterator[Share]:
    buffers = masters(zero)
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        if is_partitioned(parameter):
            index, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            start, run = own_weights(parameter, rank)
            yield Share(parameter, start, run.numel(), buffers[index], offset)
        elif (mapping := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
            own, place = mapping.lp_fragment_address, mapping.hp_fragment_address
            yield Share(parameter, own.start, own.numel, buffers[mapping.param_group_index], place.start)
