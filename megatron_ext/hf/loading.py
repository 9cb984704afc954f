"""Read a stock or an edited model with the installed package. A folder's own code is never run."""

import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..checkpoints.locate import TEXT_TRACKER
from ..errors import DirgeoError, explaining
from ..geometry.edit import NONE, Edit
from ..quiet import quiet_transformers
from ..tokenizer import read_tokenizer
from .carried.carried_code import OWN_TYPE
from .carried.configuration_megatron_gpt import MegatronGPTConfig
from .carried.guards import EDIT_KEY
from .carried.layers import EDITED_PREFIX, POINTS_KEY, check_edit, stated_points
from .carried.modeling_dirgeo import CAUSAL, edited_classes, identity, own_family, stock_architecture
from .model_files import COMPILED, refuse_unread, tensor_names, weight_files

# This lets every tool read the family of last resort like a stock family, with the installed code.
AutoConfig.register(OWN_TYPE, MegatronGPTConfig, exist_ok=True)
with suppress(DirgeoError):  # under an older transformers, which llmcompressor needs, the other families work
    for _auto, _head in own_family().CLASSES.items():
        if _auto != "AutoConfig":
            getattr(transformers, _auto).register(MegatronGPTConfig, _head, exist_ok=True)


def read_config(path_or_name: str | Path) -> tuple[PreTrainedConfig, Edit]:
    """Return the stock architecture's config and the model's edit, which is `none` for a stock model.

    Args:
        path_or_name: a folder or a Hub name.

    Raises:
        DirgeoError: if there is no readable config, or the model needs code that transformers does not have.
    """
    stored = stored_config(path_or_name)
    if "/" in str(stored.get("attn_implementation")):
        raise DirgeoError(
            f"The config of {path_or_name} asks for an attention kernel on the Hub, but dirgeo never runs "
            "such code. Remove attn_implementation from config.json."
        )
    model_type = str(stored.get("model_type"))
    if not model_type.startswith(EDITED_PREFIX):
        if EDIT_KEY in stored:
            raise DirgeoError(
                f"{path_or_name} has an edit in its config, but its model type is plain {model_type!r}. So "
                f"transformers would run it without the edit. Remove {EDIT_KEY!r} from its config.json and "
                "use `dirgeo edit`."
            )
        if stock_type := _type_behind_alias(stored):
            own = {key: value for key, value in stored.items() if key not in ("model_type", "auto_map")}
            return _config_from(stock_type, own, path_or_name), Edit(NONE)
        if model_type not in CONFIG_MAPPING:
            raise DirgeoError(
                f"{path_or_name} has the model type {model_type!r}, which transformers does not know. "
                "dirgeo never runs a model's own code; a newer transformers may support this model type."
            )
        with _reading("config", path_or_name):
            return AutoConfig.from_pretrained(str(path_or_name), trust_remote_code=False), Edit(NONE)
    edit = Edit.from_dict(stored.pop(EDIT_KEY, {}))
    if (model_type := model_type.removeprefix(EDITED_PREFIX)) not in CONFIG_MAPPING:
        raise DirgeoError(
            f"{path_or_name} is an edited {model_type!r} model, and the installed transformers does not "
            "know that type. Upgrade dirgeo and transformers."
        )
    settings = {key: value for key, value in stored.items() if key not in (*identity(model_type), POINTS_KEY)}
    settings["architectures"] = [stock_architecture(model_type)]
    return _config_from(model_type, settings, path_or_name), edit


def _config_from(model_type: str, settings: dict[str, Any], path_or_name: str | Path) -> PreTrainedConfig:
    with _reading("config", path_or_name):
        return CONFIG_MAPPING[model_type].from_dict(settings, name_or_path=str(path_or_name))


def _type_behind_alias(stored: dict[str, Any]) -> str | None:
    """If the config's model type is an alias, return the real type, such as DeepSeek-V3's for Kimi K2.

    transformers lists some of these aliases. For the others, `architectures` contains a class of
    transformers.
    """
    stated = str(stored.get("model_type"))
    if stated.startswith(EDITED_PREFIX):
        return None
    if stated in CONFIG_MAPPING:
        config = CONFIG_MAPPING[stated]
    else:
        names = stored.get("architectures")
        named = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
        config = getattr(named, "config_class", None)
    return config.model_type if config and config.model_type != stated else None


def check_editable(path_or_name: str | Path, edit: Edit) -> PreTrainedConfig:
    """Return the model's config. Raise an error if `edit` cannot be applied to the model."""
    config, present = read_config(path_or_name)
    if not present.is_none:
        raise DirgeoError(
            f"{path_or_name} already has the edit {present}, and edits do not stack. "
            "Start from the unedited model."
        )
    check_edit(config, edit, stated_points(config))
    return config


def stored_config(path_or_name: str | Path) -> dict[str, Any]:
    """`config.json` as it is written."""
    path = Path(path_or_name)
    # Hub names have one slash at most and do not begin with a dot.
    is_path = path.exists() or path.is_absolute() or len(path.parts) > 2 or str(path_or_name).startswith(".")
    if is_path and not (path / "config.json").is_file():
        if (path / TEXT_TRACKER).exists():
            raise DirgeoError(f"{path} is a Megatron checkpoint. Convert it with `dirgeo export` first.")
        raise DirgeoError(f"{path} is not a folder with a config.json. Pass a Hugging Face model.")
    missing = f"{path_or_name} is not a folder here, and cannot be read from the Hub"
    with _reading("config", path_or_name) if is_path else explaining(missing, kinds=(OSError, ValueError)):
        return PreTrainedConfig.get_config_dict(str(path_or_name))[0]


def load_model(
    path_or_name: str | Path, dtype: torch.dtype | str | None = None, device: torch.device | str = "cpu"
) -> PreTrainedModel:
    """Load a causal language model in eval mode, with its edit if it has one. No code from its folder is run.

    Args:
        path_or_name: a folder or a Hub name.
        dtype: by default, the one that the model is stored in.
        device: where to put the model.

    Raises:
        DirgeoError: if the model cannot be read, or its weights do not match its config.
    """
    return load_weights(model_class(path_or_name), path_or_name, dtype).to(device).eval()


def model_class(path_or_name: str | Path) -> type[PreTrainedModel]:
    """Return the class of a stock or an edited causal language model."""
    config, edit = read_config(path_or_name)
    if not edit.is_none:
        return edited_classes(config.model_type)[CAUSAL]
    if config.model_type == OWN_TYPE:
        return own_family().CLASSES[CAUSAL]
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise DirgeoError(
            f"{path_or_name} is a {config.model_type} model, which is not a causal language model."
        )
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def check_weights(path_or_name: str | Path) -> None:
    """Run the checks of `load_model` without keeping any weights.

    The tensors of a quantized model are checked only when it is really loaded.
    """
    if getattr(read_config(path_or_name)[0], "quantization_config", None):
        weight_files(path_or_name)
        return
    with quiet_transformers():
        load_weights(model_class(path_or_name), path_or_name, None, device_map="meta", use_kernels=False)


def load_weights(
    loader: Any, path_or_name: str | Path, dtype: torch.dtype | str | None, whole: bool = True, **options: Any
) -> PreTrainedModel:
    """Call `loader.from_pretrained`. Refuse a model that lacks weights or, if `whole`, leaves some unread."""
    if any(COMPILED in name for name in tensor_names(path_or_name)):
        options["key_mapping"] = {f"^{re.escape(COMPILED)}": "", re.escape(f".{COMPILED}"): "."}
    config, edit = read_config(path_or_name)
    if edit.is_none and loader.config_class not in config.sub_configs.values():
        options["config"] = config  # or the class would read config.json with its own config class
    with _reading("weights", path_or_name):
        model, found = loader.from_pretrained(
            str(path_or_name),
            dtype=dtype or "auto",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the error below can report them
            **options,
        )
    # transformers would fill these with random numbers.
    if lacking := sorted({*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}):
        raise DirgeoError(
            f"In {path_or_name}, some of the model's tensors are missing or have the wrong shape "
            f"({len(lacking)} in all), such as {lacking[0]}. Check that its config.json and its weights "
            "belong together."
        )
    if whole:
        refuse_unread(path_or_name, found["unexpected_keys"])
    return model


def load_tokenizer(path_or_name: str | Path) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a stock or an edited model.

    Args:
        path_or_name: a folder or a Hub name.

    Raises:
        DirgeoError: if the model has no tokenizer that can be read.
    """
    config, edit = read_config(path_or_name)
    # An edited model's tokenizer class comes from the tokenizer's files, as it does under remote code.
    hint = config if edit.is_none and config.model_type != OWN_TYPE else PreTrainedConfig()
    remedy = "Save a tokenizer into its folder, or export it again with --tokenizer."
    return read_tokenizer(path_or_name, remedy=remedy, config=hint)


def _reading(what: str, path_or_name: str | Path) -> AbstractContextManager[None]:
    kinds = OSError, ValueError, SafetensorError, StrictDataclassError
    return explaining(f"Cannot read the {what} of {path_or_name}", kinds=kinds)
