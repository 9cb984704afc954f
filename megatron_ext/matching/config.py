"""Convert between an `Architecture` and a transformers config."""

from typing import Any

from transformers import PreTrainedConfig

from ..errors import DirgeoError
from ..families import CONVERTIBLE
from ..families.common.architecture import TANH_GELU, Architecture
from ..families.common.config_rules import refuse
from ..families.common.family import ConvertibleFamily

_SAME_ACTIVATION = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast"), TANH_GELU),
    "gelu_python": "gelu",
    "swish": "silu",
}


def config_entries(family: ConvertibleFamily, model: Architecture) -> dict[str, Any]:
    entries = {key: getattr(model, name) for name, key in family.keys.items()}
    for rule in family.rules:
        entries |= rule.write(model)
    return {"model_type": family.model_type, **entries, **family.required}


def architecture_of(config: PreTrainedConfig, model_type: str = "") -> tuple[ConvertibleFamily, Architecture]:
    """Return a config's family and architecture. `model_type` overrides the config's own model type."""
    if (family := CONVERTIBLE.get(model_type or config.model_type)) is None:
        raise DirgeoError(
            f"dirgeo cannot import a model of type {config.model_type!r}, only {', '.join(CONVERTIBLE)}."
        )
    config = config.get_text_config()
    for key, value in family.required.items():
        if getattr(config, key) != value:
            refuse(key, getattr(config, key), value)
    fields: dict[str, Any] = {name: getattr(config, key, None) for name, key in family.keys.items()}
    for rule in family.rules:
        fields |= rule.read(config)
    fields["activation"] = _SAME_ACTIVATION.get(fields["activation"], fields["activation"])
    width, heads = fields["hidden_size"], fields["num_attention_heads"]
    implied = {"num_query_groups": heads, "kv_channels": width // heads, "ffn_hidden_size": 4 * width}
    stated = {name: value for name, value in fields.items() if value is not None}
    return family, Architecture(**{**implied, **family.always, **stated})
