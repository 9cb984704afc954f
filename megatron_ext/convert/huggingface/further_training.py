"""Translate between Megatron's arguments and config.json the settings that only further training reads.

A setting goes under its usual key where the family has one, and otherwise into a record of our own.
"""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING

from ...errors import DirgeoError
from ...families.common.architecture import Architecture
from ...families.common.family import ConvertibleFamily
from ...formats import FURTHER_TRAINING

KEY = "dirgeo_further_training"
_COEFFICIENT, _BALANCING = "moe_aux_loss_coeff", "moe_router_load_balancing_type"
# Argument -> Megatron's default.
_DEFAULTS = {
    "init_method_std": 0.02,
    "hidden_dropout": 0.0,  # what a family without it has
    _COEFFICIENT: 0.0,
    _BALANCING: "aux_loss",
    "moe_z_loss_coeff": None,
    "moe_input_jitter_eps": None,
    "moe_router_bias_update_rate": 1e-3,
    "mup_base_hidden_size": None,  # which scales the learning rates
}
_CONFIG_KEYS = {
    "init_method_std": "initializer_range",
    _COEFFICIENT: "router_aux_loss_coef",
    "moe_input_jitter_eps": "router_jitter_noise",
}


def config_entries(
    settings: Mapping[str, Any], family: ConvertibleFamily, held: Architecture
) -> dict[str, Any]:
    """Return what an export adds to its config."""
    values = {name: settings.get(name, default) for name, default in _defaults(held).items()}
    entries = {
        key: _one_number(name, values)
        for name, key in _CONFIG_KEYS.items()
        if name in values and hasattr(CONFIG_MAPPING[family.model_type], key)
    }
    stated = {name: entries[key] for name, key in _CONFIG_KEYS.items() if key in entries}
    stated["hidden_dropout"] = held.hidden_dropout
    rest = {
        name: x for name, x in values.items() if (x or None) != (stated.get(name, _DEFAULTS[name]) or None)
    }
    return entries | ({KEY: FURTHER_TRAINING.stamp({"settings": rest})} if rest else {})


def arguments_from(config: Any, model: Architecture) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments that an import adds to its flags, and notes."""
    values = {**_defaults(model), "hidden_dropout": model.hidden_dropout}
    if model.num_experts and getattr(config, "aux_loss_alpha", None):  # DeepSeek's own names
        values[_COEFFICIENT] = config.aux_loss_alpha
        values[_BALANCING] = "seq_aux_loss" if getattr(config, "seq_aux", False) else "aux_loss"
    values |= {name: x for name, x in _recorded(config).items() if name in values}
    for name, key in _CONFIG_KEYS.items():  # these keys win, since the user may have changed one
        stated = getattr(config, key, None)
        if name in values and stated is not None and stated != _one_number(name, values):
            values[name] = stated
            if name == _COEFFICIENT and values[_BALANCING] not in ("seq_aux_loss", "global_aux_loss"):
                values[_BALANCING] = _DEFAULTS[_BALANCING]
    notes = []
    if values.get(_COEFFICIENT) and hasattr(config, _CONFIG_KEYS[_COEFFICIENT]):
        notes.append(
            "--moe-aux-loss-coeff is copied from the model's router_aux_loss_coef. But the two libraries "
            "scale the auxiliary loss differently. Megatron sums it over the layers and divides by top-k. "
            "transformers computes it over all layers at once, and does not divide."
        )
    return {name: x for name, x in values.items() if x != _DEFAULTS[name]}, notes


def _defaults(model: Architecture) -> dict[str, Any]:
    absent = ("moe_",) * (not model.num_experts) + ("mup_",) * (model.mup_output_mult == 1)
    return {name: x for name, x in _DEFAULTS.items() if not name.startswith(absent)}


def _one_number(name: str, values: Mapping[str, Any]) -> float:
    """Return a setting as the one number that transformers stores. Balancing losses' weights are summed."""
    if name != _COEFFICIENT:
        return float(values[name] or 0)
    kinds, weights = (x if isinstance(x, list) else [x] for x in (values[_BALANCING], values[name]))
    return float(sum(weight for kind, weight in zip(kinds, weights, strict=False) if "aux_loss" in str(kind)))


def _recorded(config: Any) -> dict[str, Any]:
    match record := getattr(config, KEY, None):
        case None:
            return {}
        case {"version": _, "settings": dict()}:
            return FURTHER_TRAINING.upgrade(record, f"{KEY} in config.json")["settings"]
    raise DirgeoError(f"{KEY} in config.json is damaged. Remove that key; the model does not need it.")
