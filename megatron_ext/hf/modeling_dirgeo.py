"""Define the classes of an edited model: the family's stock classes, with the edit of `config.json`.

A saved model holds a copy of this file and of those that it imports, and needs only torch and transformers.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from ..families import EDIT_POINTS
from ..geometry.edit import Edit
from .carried_code import ENTRY, write_code
from .hooks import install
from .layers import EDITED_PREFIX

EDIT_KEY = "dirgeo_edit"

# Given a foreign `model_type`, a stock class only warns, and would run unedited. It does stop at an
# implementation that it does not know, and prints its name. Two, because callers often override one.
_REFUSAL = "dirgeo: this model is edited, so load it with AutoModelForCausalLM and trust_remote_code=True"
STOCK_CLASS_GUARDS = {"attn_implementation": _REFUSAL, "experts_implementation": _REFUSAL}


def stock_names(model_type: str) -> dict[str, str]:
    """The family's classes in transformers, by the auto class that loads each."""
    points = EDIT_POINTS[model_type]
    endings = {"AutoConfig": points.config, "AutoModel": points.base, "AutoModelForCausalLM": points.head}
    return {auto: points.prefix + ending for auto, ending in endings.items()}


def identity(model_type: str) -> dict[str, Any]:
    """The entries of `config.json` that lead transformers here, for a stock `model_type`."""
    auto_map = {auto: f"{ENTRY}.Dirgeo{name}" for auto, name in stock_names(model_type).items()}
    return {"model_type": EDITED_PREFIX + model_type, "auto_map": auto_map, **STOCK_CLASS_GUARDS}


@cache
def edited_classes(model_type: str) -> dict[str, Any]:
    """Made on demand, so that loading one family does not import them all."""
    names = stock_names(model_type)
    config_class = _config_class(getattr(transformers, names.pop("AutoConfig")))
    models = {auto: _model_class(getattr(transformers, name), config_class) for auto, name in names.items()}
    # transformers finds by these names how stored tensors map to modules: a mixture's experts, for one.
    renamed = {model_type: config_class.model_type} | {name: f"Dirgeo{name}" for name in names.values()}
    for stock, edited in renamed.items():
        if mapping := get_checkpoint_conversion_mapping(stock):
            register_checkpoint_conversion_mapping(edited, mapping, overwrite=True)
    return {"AutoConfig": config_class, **models}


def __getattr__(name: str) -> type:
    for model_type in EDIT_POINTS:
        for auto, stock in stock_names(model_type).items():
            if name == f"Dirgeo{stock}":
                return edited_classes(model_type)[auto]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _config_class(stock: type[PreTrainedConfig]) -> type[PreTrainedConfig]:
    class Edited(stock):
        model_type = EDITED_PREFIX + stock.model_type

        def to_dict(self) -> dict[str, Any]:
            return super().to_dict() | identity(stock.model_type)

        def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            write_code(Path(save_directory))
            super().save_pretrained(save_directory, *args, **kwargs)

    Edited.__name__ = Edited.__qualname__ = f"Dirgeo{stock.__name__}"
    return Edited


def _model_class(
    stock: type[PreTrainedModel], edited_config: type[PreTrainedConfig]
) -> type[PreTrainedModel]:
    class Edited(stock):
        config_class = edited_config

        def __init__(self, config: PreTrainedConfig) -> None:
            edit = Edit.from_dict(getattr(config, EDIT_KEY, {}))
            for guard, refusal in STOCK_CLASS_GUARDS.items():
                if getattr(config, f"_{guard}") == refusal:
                    setattr(config, f"_{guard}", None)
            super().__init__(config)
            install(self, edit)

        @classmethod
        def _can_set_experts_implementation(cls) -> bool:
            # transformers answers by reading the source of the class's module, and would loop over experts.
            return stock._can_set_experts_implementation()

    Edited.__name__ = Edited.__qualname__ = f"Dirgeo{stock.__name__}"
    return Edited
