"""Prune with Wanda (Sun, Liu, Bair and Kolter, 2023), which drops the weights of least `|w|·‖x‖`.

dirgeo implements it because llmcompressor dropped it in 0.15. torchao's version is a different method: it
scores by the squared norm, and compares weights across a whole matrix.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ...errors import DirgeoError
from ...hf.layers import find_decoder, layers_of

type Call = tuple[tuple[Any, ...], dict[str, Any]]


def matrices(layer: nn.Module) -> dict[nn.Module, Tensor]:
    """Return each linear map's weight, as `[outputs, inputs]`. Refuse a layer that has any other matrix."""
    found = {}
    for name, module in layer.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            weight: Any = module.weight
            found[module] = weight.data.T if isinstance(module, Conv1D) else weight.data
        elif any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
            raise DirgeoError(
                f"dirgeo compresses only linear layers, and this model's {name} is not one. Compress the "
                "model with another tool, and pass the resulting checkpoints to this command."
            )
    return found


def input_widths(model: nn.Module) -> set[int]:
    return {weight.size(1) for layer in layers_of(model) for weight in matrices(layer).values()}


@torch.no_grad()
def prune(
    model: PreTrainedModel,
    calibration: Tensor,
    block: int | None,
    batch_size: int,
    progress: Callable[[float], None],
) -> None:
    """Zero half of each output's weights, in place. With `block`, zero half of each block of weights.

    A block is `block` consecutive weights. Each layer is calibrated on the output of the pruned layers before
    it, as in the method's paper.
    """
    layers = layers_of(model)
    calls = _calls(model, calibration[:1])
    streams = [_calls(model, batch, first_only=True)[0][0][0] for batch in calibration.split(batch_size)]
    for index, (layer, (args, kwargs)) in enumerate(zip(layers, calls, strict=True)):
        weights = matrices(layer)
        squares = {
            module: torch.zeros(weight.size(1), device=weight.device) for module, weight in weights.items()
        }
        with ExitStack() as hooks:
            for module, total in squares.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(_add_squares, total)))
            for stream in streams:
                layer(stream, *args[1:], **kwargs)
        for module, weight in weights.items():
            weight.masked_fill_(_lesser_half(weight.abs() * squares[module].sqrt(), block), 0)
        for position, stream in enumerate(streams):
            streams[position] = layer(stream, *args[1:], **kwargs)
        progress((index + 1) / len(layers))


def _lesser_half(scores: Tensor, block: int | None) -> Tensor:
    groups = scores.reshape(-1, block or scores.size(1))
    least = groups.argsort(dim=1, stable=True)[:, : groups.size(1) // 2]
    return torch.zeros_like(groups, dtype=torch.bool).scatter_(1, least, True).view(scores.shape)


def _add_squares(total: Tensor, module: nn.Module, args: tuple[Tensor, ...]) -> None:
    total += args[0].flatten(0, -2).float().square().sum(0)


class _Enough(Exception):
    pass


def _calls(model: PreTrainedModel, ids: Tensor, first_only: bool = False) -> list[Call]:
    """Return each layer's arguments. One window's masks and positions fit any batch of the same length."""
    calls: list[Call] = []

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append((args, kwargs))
        if first_only:
            raise _Enough

    with ExitStack() as hooks, suppress(_Enough):
        for layer in layers_of(model):
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        find_decoder(model)[0](input_ids=ids.to(model.device), use_cache=False)
    return calls
