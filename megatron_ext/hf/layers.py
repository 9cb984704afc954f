"""Find the layers and the edit points of any model in memory, for the tools that edit or measure it."""

from weakref import WeakKeyDictionary

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from ..families.common.edit_points import EditPoints
from .carried.layers import POINTS_KEY, check_decoder, decoder_at, parts_of, stated_points
from .proof.points import prove_points

_proved: WeakKeyDictionary[nn.Module, EditPoints] = WeakKeyDictionary()


def implemented_as(config: PreTrainedConfig) -> str:
    """Return the model type whose code runs this config, such as Llama's for InternLM3."""
    head = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return head.config_class.model_type if head else config.model_type


def points_of(model: nn.Module) -> EditPoints:
    """Return the model's edit points. If they are not known, find them once by running a few tokens."""
    parts = parts_of(model)
    check_decoder(parts[0].config)
    in_use = (getattr(part, POINTS_KEY, None) or _proved.get(part) for part in parts)
    stated = stated_points(parts[0].config) or stated_points(parts[0].config, implemented_as(parts[0].config))
    if points := stated or next(filter(None, in_use), None):
        return points
    points = prove_points(parts[0])
    _proved[decoder_at(model, points)] = points
    return points


def find_decoder(model: nn.Module) -> tuple[PreTrainedModel, EditPoints]:
    """Return the module that holds the text layers, under any head or wrapper."""
    points = points_of(model)
    return decoder_at(model, points), points


def layers_of(model: nn.Module) -> nn.ModuleList:
    decoder, points = find_decoder(model)
    return decoder.get_submodule(points.layers)
