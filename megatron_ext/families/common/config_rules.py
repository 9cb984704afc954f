"""Translate, in both directions, the settings that transformers and Megatron spell differently.

Writing never raises an error. If a family cannot express a setting, reading the config back shows the loss.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ...errors import DirgeoError
from .architecture import Architecture

type Entries = dict[str, Any]

# Field of `Architecture` -> the config key under which most families keep it.
USUAL_KEYS = {
    "num_layers": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
    "tied_embeddings": "tie_word_embeddings",
    "activation": "hidden_act",
    **{key: key for key in ("hidden_size", "num_attention_heads", "max_position_embeddings")},
    **{key: key for key in ("vocab_size", "attention_dropout")},
}


class ConfigRule(NamedTuple):
    write: Callable[[Architecture], Entries]
    """The config's entries."""
    read: Callable[[Any], Entries]
    """The fields of `Architecture`, from a transformers config."""


def refuse(key: str, value: object, supported: object) -> NoReturn:
    raise DirgeoError(
        f"The model has {key}={value!r}, but Megatron's GPT model supports only {supported}. "
        "This model cannot be imported without changing what it computes."
    )


ATTENTION_BIAS = ConfigRule(
    lambda model: {"attention_bias": model.qkv_bias or model.proj_bias},
    lambda config: {"qkv_bias": config.attention_bias, "proj_bias": config.attention_bias},
)


def _write_window(model: Architecture) -> Entries:
    """Write the window's size plus 1: transformers counts the token itself, and Megatron does not."""
    return {"sliding_window": None if model.window_size is None else model.window_size + 1}


def _read_window(config: Any, layers: tuple[int, ...] | None = None) -> Entries:
    layers = tuple(range(config.num_hidden_layers)) if layers is None else layers
    if config.sliding_window is None or not layers:
        return {}
    return {"window_size": config.sliding_window - 1, "window_layers": layers}


def _write_layer_types(model: Architecture) -> Entries:
    kinds = ["sliding" if layer in model.window_layers else "full" for layer in range(model.num_layers)]
    return {**SWITCHED_WINDOW.write(model), "layer_types": [f"{kind}_attention" for kind in kinds]}


WINDOW = ConfigRule(_write_window, _read_window)
SWITCHED_WINDOW = ConfigRule(
    lambda model: {**_write_window(model), "use_sliding_window": model.window_size is not None}, _read_window
)
WINDOW_BY_LAYER = ConfigRule(
    _write_layer_types,
    lambda config: _read_window(
        config, tuple(layer for layer, kind in enumerate(config.layer_types) if kind == "sliding_attention")
    ),
)
