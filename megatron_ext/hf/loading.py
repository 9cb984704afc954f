"""Read a stock or an edited model with the installed package. A folder's own code is never run."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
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
from ..families import EDIT_POINTS
from ..geometry.edit import NONE, Edit
from ..tokenizer import read_tokenizer
from .carried.guards import EDIT_KEY
from .carried.layers import EDITED_PREFIX, check_edit
from .carried.modeling_dirgeo import edited_classes, identity, stock_names


def read_config(path_or_name: str | Path) -> tuple[PreTrainedConfig, Edit]:
    """Return the stock architecture's config and the model's edit, which is `none` for a stock model."""
    stored = _stored_config(path_or_name)
    model_type = str(stored.get("model_type"))
    if not model_type.startswith(EDITED_PREFIX):
        if EDIT_KEY in stored:
            raise DirgeoError(
                f"{path_or_name} has an edit but the stock model type {model_type!r}, so transformers would "
                f"run it unedited. Remove {EDIT_KEY!r} from its config.json and use `dirgeo edit`."
            )
        if model_type not in CONFIG_MAPPING:
            raise DirgeoError(
                f"{path_or_name} has the model type {model_type!r}, which transformers does not know. "
                "dirgeo never runs a model's own code; a newer transformers may have it built in."
            )
        with _reading("config", path_or_name):
            return AutoConfig.from_pretrained(str(path_or_name), trust_remote_code=False), Edit(NONE)
    edit = Edit.from_dict(stored.pop(EDIT_KEY, {}))
    if (model_type := model_type.removeprefix(EDITED_PREFIX)) not in EDIT_POINTS:
        raise DirgeoError(f"{path_or_name} is an edited {model_type!r} model. Upgrade dirgeo to read it.")
    settings = {key: value for key, value in stored.items() if key not in identity(model_type)}
    settings["architectures"] = [stock_names(model_type)["AutoModelForCausalLM"]]
    with _reading("config", path_or_name):
        return CONFIG_MAPPING[model_type].from_dict(settings, name_or_path=str(path_or_name)), edit


def check_editable(path_or_name: str | Path, edit: Edit) -> PreTrainedConfig:
    """The model's config, if the model can take `edit`."""
    config, present = read_config(path_or_name)
    if not present.is_none:
        raise DirgeoError(
            f"{path_or_name} already has the edit {present}, and edits do not stack. "
            "Start from the unedited model."
        )
    check_edit(config, edit)
    return config


def _stored_config(path_or_name: str | Path) -> dict[str, Any]:
    """`config.json` as it is written."""
    path = Path(path_or_name)
    # Hub names have one slash at most and do not begin with a dot.
    is_path = path.exists() or path.is_absolute() or len(path.parts) > 2 or str(path_or_name).startswith(".")
    if is_path and not (path / "config.json").is_file():
        if (path / TEXT_TRACKER).exists():
            raise DirgeoError(f"{path} is a Megatron checkpoint. Convert it with `dirgeo export` first.")
        raise DirgeoError(f"{path} is not a folder with a config.json. Name a Hugging Face model.")
    with _reading("config", path_or_name):
        return PreTrainedConfig.get_config_dict(str(path_or_name))[0]


def load_model(
    path_or_name: str | Path, dtype: torch.dtype | str | None = None, device: torch.device | str = "cpu"
) -> PreTrainedModel:
    """Load a causal language model with its edit, if any, in eval mode and by default in its stored dtype."""
    return load_weights(model_class(path_or_name), path_or_name, dtype).to(device).eval()


def model_class(path_or_name: str | Path) -> type[PreTrainedModel]:
    """Return the class of a stock or an edited causal language model."""
    config, edit = read_config(path_or_name)
    if not edit.is_none:
        return edited_classes(config.model_type)["AutoModelForCausalLM"]
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise DirgeoError(
            f"{path_or_name} is a {config.model_type} model, which is no causal language model."
        )
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def load_weights(loader: Any, path_or_name: str | Path, dtype: torch.dtype | str | None) -> PreTrainedModel:
    """Call `loader.from_pretrained`, and refuse a model that lacks weights."""
    with _reading("weights", path_or_name):
        model, found = loader.from_pretrained(
            str(path_or_name),
            dtype=dtype or "auto",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so as to name them below
        )
    # transformers would fill these with random numbers.
    if lacking := sorted({*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}):
        raise DirgeoError(
            f"{path_or_name} has no weights of the right shape for {lacking[0]} ({len(lacking)} in all). "
            "Check that its config.json and its weights belong together."
        )
    return model


def load_tokenizer(path_or_name: str | Path) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a stock or an edited model."""
    config, edit = read_config(path_or_name)
    # An edited model's tokenizer is the class that its own files name, as it is under remote code.
    hint = config if edit.is_none else PreTrainedConfig()
    remedy = "Save one into it, or export it again with --tokenizer."
    return read_tokenizer(path_or_name, remedy=remedy, config=hint)


def _reading(what: str, path_or_name: str | Path) -> AbstractContextManager[None]:
    kinds = OSError, ValueError, SafetensorError, StrictDataclassError
    return explaining(f"Cannot read the {what} of {path_or_name}", kinds=kinds)
