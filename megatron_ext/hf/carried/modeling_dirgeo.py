"""Define the classes of an edited model: the family's stock classes, with the edit of `config.json`.

A saved model holds a copy of this file and of those that it imports, and needs only torch and transformers.
"""

# ruff: noqa: E402

from transformers.utils.versions import require_version

# First, because under an older release the imports below would fail without naming the cause.
require_version("transformers>=5.17", "This model's code needs it: pip install 'transformers>=5.17'")

import os
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.modeling_layers import GenericForSequenceClassification

from ...families import EDIT_POINTS
from .carried_code import ENTRY, write_code
from .guards import BUILDING, EDIT_KEY, STOCK_CLASS_GUARDS, ConfigWatch, building_edited, check_config_entry
from .hooks import install
from .layers import EDITED_PREFIX, find_decoder
from .peft_defaults import share_peft_defaults
from .vllm_edit import is_built_by_vllm


def stock_names(model_type: str) -> dict[str, str]:
    """Name the family's classes in transformers, by the auto class that loads each."""
    points = EDIT_POINTS[model_type]
    endings = {"AutoConfig": points.config, "AutoModel": points.base, "AutoModelForCausalLM": points.head}
    endings["AutoModelForSequenceClassification"] = points.base.replace("Model", "ForSequenceClassification")
    return {auto: points.prefix + ending for auto, ending in endings.items()}


def identity(model_type: str) -> dict[str, Any]:
    """Return the entries of `config.json` that lead transformers here, for a stock `model_type`."""
    auto_map = {auto: f"{ENTRY}.Dirgeo{name}" for auto, name in stock_names(model_type).items()}
    return {"model_type": EDITED_PREFIX + model_type, "auto_map": auto_map, **STOCK_CLASS_GUARDS}


@cache
def edited_classes(model_type: str) -> dict[str, Any]:
    """Make one family's classes. That is done on demand, so that loading one does not import them all."""
    names = stock_names(model_type)
    config_class = _config_class(getattr(transformers, names.pop("AutoConfig")))
    base = getattr(transformers, names["AutoModel"])
    models = {auto: _model_class(_stock_class(name, base), config_class) for auto, name in names.items()}
    AutoModel.register(config_class, models["AutoModel"], exist_ok=True)  # a classifier builds its base so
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


def _stock_class(name: str, base: type) -> Any:
    """Return transformers' class, or for a family that has no classifier make the usual one."""
    if hasattr(transformers, name):
        return getattr(transformers, name)
    return type(name, (GenericForSequenceClassification, *base.__bases__), {"__module__": base.__module__})


def _config_class(stock: type[PreTrainedConfig]) -> type[PreTrainedConfig]:
    class Edited(stock):
        model_type = EDITED_PREFIX + stock.model_type

        def __setattr__(self, name: str, value: Any) -> None:
            check_config_entry(self, name, value)
            super().__setattr__(name, value)

        def to_dict(self) -> dict[str, Any]:
            # PEFT calls this just before it looks up its defaults, and may be imported after the model.
            share_peft_defaults(stock.model_type, self.model_type)
            entries = super().to_dict() | identity(stock.model_type)
            entries.pop(BUILDING, None)
            return entries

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
            watch = ConfigWatch(getattr(config, EDIT_KEY, {}))
            with building_edited(config):
                super().__init__(config)
            self.dirgeo_watch = watch
            if not hasattr(find_decoder(self)[0], EDIT_KEY):  # a classifier's base has it already
                install(self, watch.edit)
            if not is_built_by_vllm(config):
                self.base_model.register_forward_pre_hook(watch.before_forward)

        def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
            self.dirgeo_watch.check(self.config)
            return super().save_pretrained(*args, **kwargs)

        @classmethod
        def _can_set_experts_implementation(cls) -> bool:
            # transformers answers by reading the source of the class's module, and would loop over experts.
            return stock._can_set_experts_implementation()

    Edited.__name__ = Edited.__qualname__ = f"Dirgeo{stock.__name__}"
    return Edited
