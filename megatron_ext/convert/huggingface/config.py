"""Convert between an `Architecture` and a transformers config, and choose the family to export to."""

import copy
from dataclasses import asdict, replace
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig

from ...errors import DirgeoError
from ...families import CONVERTIBLE
from ...families.common.architecture import BIASES, DROPOUTS, TANH_GELU, Architecture
from ...families.common.config_rules import refuse
from ...families.common.family import ConvertibleFamily

_SAME_ACTIVATION = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast"), TANH_GELU),
    "gelu_python": "gelu",
    "swish": "silu",
}
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id")
# The arguments behind the fields that are not named after one.
_ARGUMENTS = {
    "qkv_bias": "add_qkv_bias",
    "proj_bias": "add_bias_linear",
    "mlp_bias": "add_bias_linear",
    "gated_linear_unit": "a gated MLP (swiglu)",
    "window_layers": "window_attn_skip_freq (as layers)",
    "moe_layers": "moe_layer_freq (as layers)",
}


def config_entries(family: ConvertibleFamily, model: Architecture) -> dict[str, Any]:
    entries = {key: getattr(model, name) for name, key in family.keys.items()}
    for rule in family.rules:
        entries |= rule.write(model)
    return {"model_type": family.model_type, **entries, **family.required}


def architecture_of(config: PreTrainedConfig) -> tuple[ConvertibleFamily, Architecture]:
    if (family := CONVERTIBLE.get(config.model_type)) is None:
        raise DirgeoError(
            f"dirgeo cannot import a model of type {config.model_type!r}, only {', '.join(CONVERTIBLE)}."
        )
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


def choose_family(
    model: Architecture, avoid: ConvertibleFamily | None = None
) -> tuple[ConvertibleFamily, Architecture]:
    """The family that computes the same function, and the model as that family has it.

    The two differ only in dropout, and where the family has more than the model: biases, which will be
    zeros, and a key and value for each head, which will be copies.
    """
    wider, misses = [], []
    for family in (family for family in CONVERTIBLE.values() if family is not avoid):
        try:
            entries = copy.deepcopy(config_entries(family, model)) | dict.fromkeys(_SPECIAL_TOKENS)
            held = architecture_of(CONFIG_MAPPING[family.model_type].from_dict(entries))[1]
        except (ValueError, StrictDataclassError) as error:
            if all(getattr(model, name) == value for name, value in family.always.items()):
                misses.append((family, [f"refuses it: {str(error).strip().splitlines()[-1].strip()}"]))
            continue
        if lost := _lost(model, held):
            misses.append((family, lost))
        elif any(getattr(held, name) != getattr(model, name) for name in (*BIASES, "num_query_groups")):
            wider.append((family, held))
        else:
            return family, held
    if wider:
        return min(wider, key=lambda pair: sum(getattr(pair[1], name) for name in BIASES))
    fewest = min(len(lost) for _, lost in misses)
    closest = [f"{family.name} {' and '.join(lost)}" for family, lost in misses if len(lost) == fewest]
    raise DirgeoError(
        f"No Hugging Face family computes this model. {'; '.join(closest[:2])}.\n"
        "It can be run in Megatron only. docs/conversion.md lists the flags that each family takes."
    )


def _lost(model: Architecture, held: Architecture) -> list[str]:
    model = replace(model, num_query_groups=held.num_query_groups)
    if model.window_size != held.window_size:  # and so its layers differ too, which is no news
        model = replace(model, window_layers=held.window_layers)
    lost = (
        f"has {_ARGUMENTS.get(name, name)} = {getattr(held, name)} where the checkpoint has {value}"
        for name, value in asdict(model).items()
        if value != getattr(held, name) and name not in DROPOUTS and (value or name not in BIASES)
    )
    return list(dict.fromkeys(lost))
