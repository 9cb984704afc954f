"""Find the layers of a transformers model, for the tools that edit or measure it."""

from torch import nn

from .carried.layers import edit_points_of as edit_points_of
from .carried.layers import find_decoder


def layers_of(model: nn.Module) -> nn.ModuleList:
    decoder, points = find_decoder(model)
    return getattr(decoder, points.layers)
