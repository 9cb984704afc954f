"""Define the classes of an edited model: the family's stock classes, with the edit of `config.json`.

A saved model holds a copy of this file and of those that it imports, and needs only torch and transformers.
"""

# ruff: noqa: E402

from transformers.utils.versions import require_version

# First, because under an older release the imports below would fail without naming the cause.
require_version(
    "transformers>=5.17", "This model's code needs a newer transformers: pip install 'transformers>=5.17'"
)

import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification

from ...errors import DirgeoError
from .carried_code import ENTRY, OWN_ENTRY, OWN_TYPE, write_code
from .guards import BUILDING, EDIT_KEY, STOCK_CLASS_GUARDS, ConfigWatch, building_edited, check_config_entry
from .hooks import install_at
from .layers import EDITED_PREFIX, POINTS_KEY, decoder_at, stated_points
from .vllm_edit import is_built_by_vllm

CAUSAL, _CLASSIFIER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
_WITH_IMAGES = "AutoModelForImageTextToText"
_HEADS = {
    "AutoModel": "MODEL_MAPPING",
    CAUSAL: "MODEL_FOR_CAUSAL_LM_MAPPING",
    _CLASSIFIER: "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "AutoModelForMultipleChoice": "MODEL_FOR_MULTIPLE_CHOICE_MAPPING",
    _WITH_IMAGES: "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
}
_PEFT_CONVERSION = "peft.utils.transformers_weight_conversion"
# For a family that PEFT does not list: queries and values. The last two are latent attention's.
_LORA_TARGETS = ["q_proj", "v_proj", "q_b_proj", "kv_b_proj"]


def own_family() -> Any:
    """Return the module of Megatron GPT. It is imported by name, since other families do not carry it."""
    try:
        return import_module(f".{OWN_ENTRY}", __package__)
    except ImportError as error:
        raise DirgeoError(f"A Megatron GPT model cannot be built here. {error}") from None


@cache
def _stock_classes(model_type: str) -> dict[str, Any]:
    """Return the family's unedited classes, by the auto class that loads each."""
    if model_type == OWN_TYPE:
        return own_family().CLASSES
    config = transformers.CONFIG_MAPPING[model_type]
    found = {auto: getattr(transformers, table).get(config, None) for auto, table in _HEADS.items()}
    found = {auto: head[0] if isinstance(head, tuple) else head for auto, head in found.items()}
    parts = config.sub_configs.values()
    # Some heads of a model with images take only the text's part of the config, which has no edit.
    heads = {auto: head for auto, head in found.items() if head and head.config_class not in parts}
    if not (causal := heads.get(CAUSAL) or heads.get(_WITH_IMAGES)):
        raise DirgeoError(
            f"This {model_type!r} model cannot be saved with an edit. Saving needs a causal language model "
            "class for the whole model, and transformers has none. Use apply_edit on the loaded model."
        )
    base = heads.get("AutoModel")
    if base and _CLASSIFIER not in heads:
        name = base.__name__.removesuffix("Model") + "ForSequenceClassification"
        parents = GenericForSequenceClassification, *base.__bases__
        heads[_CLASSIFIER] = type(name, parents, {"__module__": base.__module__})
    return {"AutoConfig": config, **heads, CAUSAL: causal}


def stock_architecture(model_type: str) -> str:
    return _stock_classes(model_type)[CAUSAL].__name__


def edited_name(model_type: str, auto: str = CAUSAL) -> str:
    classes = _stock_classes(model_type)
    config, stock = classes["AutoConfig"], classes[auto]
    # Some families have only a config of their own, and run on the classes of another.
    is_borrowed = getattr(stock, "config_class", config) is not config
    return "Dirgeo" + config.__name__ * is_borrowed + stock.__name__


def identity(model_type: str) -> dict[str, Any]:
    """Return the entries of `config.json` that lead transformers here, for a stock `model_type`."""
    auto_map = {auto: f"{ENTRY}.{edited_name(model_type, auto)}" for auto in _stock_classes(model_type)}
    return {"model_type": EDITED_PREFIX + model_type, "auto_map": auto_map, **STOCK_CLASS_GUARDS}


@cache
def edited_classes(model_type: str) -> dict[str, Any]:
    """Make one family's classes, by the auto class that loads each."""
    heads = dict(_stock_classes(model_type))
    config_class = _config_class(heads.pop("AutoConfig"))
    edited = {x: _model_class(x, config_class, edited_name(model_type, auto)) for auto, x in heads.items()}
    if "AutoModel" in heads:  # other heads build their base by it
        AutoModel.register(config_class, edited[heads["AutoModel"]], exist_ok=True)
    # transformers uses these names to map stored tensors to modules, such as a mixture's experts.
    renamed = {model_type: config_class.model_type} | {x.__name__: edited[x].__name__ for x in edited}
    for stock, ours in renamed.items():
        if mapping := conversion_mapping.get_checkpoint_conversion_mapping(stock):
            conversion_mapping.register_checkpoint_conversion_mapping(ours, mapping, overwrite=True)
    _share_expert_targets(model_type, config_class.model_type)
    return {"AutoConfig": config_class, **{auto: edited[stock] for auto, stock in heads.items()}}


def __getattr__(name: str) -> type:
    stock_name = name.removeprefix("Dirgeo")
    its_config, its_base = (
        stock_name.partition("Config")[0] + "Config",
        stock_name.replace("ForSequenceClassification", "Model"),
    )
    library = own_family() if name.startswith("DirgeoMegatronGPT") else transformers
    for candidate in (its_config, stock_name, its_base):
        if stock_name != name and (stock := getattr(library, candidate, None)):
            for edited in edited_classes(getattr(stock, "config_class", stock).model_type).values():
                if edited.__name__ == name:
                    return edited
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _share_expert_targets(stock: str, edited: str) -> None:
    """Let PEFT turn a LoRA's targets into the fused experts' tensors, which it does by the model type.

    PEFT copies transformers' table on first use, which may be before or after this call.
    """
    if conversion_mapping.get_checkpoint_conversion_mapping(stock):
        for owner in (conversion_mapping, sys.modules.get(_PEFT_CONVERSION)):
            if owner is not None:
                table = owner._MODEL_TO_CONVERSION_PATTERN
                table[edited] = table.get(stock, stock)


def _share_peft_defaults(stock: str, edited: str) -> None:
    """Add the edited type to PEFT's tables, if PEFT has been imported."""
    for name, table in getattr(sys.modules.get("peft.utils.constants"), "__dict__", {}).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and stock in table:
            table.setdefault(edited, table[stock])
        elif name == "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING":
            table.setdefault(edited, _LORA_TARGETS)
    if "peft" in sys.modules:
        _keep_default_lora_targets()


@cache
def _keep_default_lora_targets() -> None:
    """Let a `LoraConfig` without targets get the default targets on an edited mixture of experts.

    Upstream: PEFT's conversion for fused experts turns `target_modules=None` into an empty set, and then
    finds nothing to train. This patch is not in `compat/`, because a saved model needs it.
    """
    with suppress(ImportError):  # a PEFT from before fused experts
        module: Any = import_module(_PEFT_CONVERSION)
        convert = module.convert_peft_config_for_transformers

        def convert_named_targets(peft_config: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            named = (getattr(peft_config, name, None) for name in ("target_modules", "target_parameters"))
            if any(named) or not hasattr(getattr(model, "config", None), EDIT_KEY):
                convert(peft_config, model, *args, **kwargs)

        module.convert_peft_config_for_transformers = convert_named_targets


def _config_class(stock: type[PreTrainedConfig]) -> type[PreTrainedConfig]:
    class Edited(stock):
        model_type = EDITED_PREFIX + stock.model_type

        def __setattr__(self, name: str, value: Any) -> None:
            check_config_entry(self, name, value)
            super().__setattr__(name, value)

        def to_dict(self) -> dict[str, Any]:
            # PEFT calls this just before it looks up its defaults, and may be imported after the model.
            _share_peft_defaults(stock.model_type, self.model_type)
            entries = super().to_dict() | identity(stock.model_type)
            entries.pop(BUILDING, None)
            return entries

        def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            write_code(Path(save_directory), stock.model_type)
            super().save_pretrained(save_directory, *args, **kwargs)

    Edited.__name__ = Edited.__qualname__ = f"Dirgeo{stock.__name__}"
    return Edited


def _model_class(
    stock: type[PreTrainedModel], edited_config: type[PreTrainedConfig], name: str
) -> type[PreTrainedModel]:
    class Edited(stock):
        config_class = edited_config

        def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
            watch, points = ConfigWatch(getattr(config, EDIT_KEY, {})), stated_points(config)
            if points is None:
                raise DirgeoError(
                    f"The config lacks {POINTS_KEY}. Run `dirgeo edit` on the stock model again."
                )
            with building_edited(config):
                super().__init__(config, *args, **kwargs)
            self.dirgeo_watch = watch
            if not hasattr(decoder_at(self, points), EDIT_KEY):  # a classifier's base has it already
                install_at(self, points, watch.edit)
            if not is_built_by_vllm(config):
                self.base_model.register_forward_pre_hook(watch.before_forward)

        def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
            self.dirgeo_watch.check(self.config)
            return super().save_pretrained(*args, **kwargs)

        @classmethod
        def is_custom_code(cls) -> bool:
            # For custom code transformers skips parts of `_init_weights`, which also fill unsaved buffers.
            return False

        @classmethod
        def _can_set_experts_implementation(cls) -> bool:
            # transformers answers by reading the source of the class's module, and would loop over experts.
            return stock._can_set_experts_implementation()

    Edited.__name__ = Edited.__qualname__ = name
    return Edited
