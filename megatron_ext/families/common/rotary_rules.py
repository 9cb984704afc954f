"""Translate rotary positions and their scaling between an `Architecture` and a transformers config."""

import math
from dataclasses import asdict
from functools import partial
from typing import Any

from ...errors import DirgeoError
from .architecture import Architecture, Yarn
from .config_rules import ConfigRule, Entries, refuse

# Megatron has no flags for these.
LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def _write_scaling(model: Architecture) -> Entries | None:
    if model.yarn is not None:
        return _write_yarn(model.yarn)
    if model.rope_scaling_factor is not None:
        return {"rope_type": "llama3", "factor": float(model.rope_scaling_factor), **LLAMA3_CONSTANTS}
    if model.rotary_seq_len_interpolation_factor is not None:
        return {"rope_type": "linear", "factor": float(model.rotary_seq_len_interpolation_factor)}
    return None


def _magnitude(factor: float, mscale: float = 1.0) -> float:
    return 0.1 * mscale * math.log(factor) + 1


def _write_yarn(yarn: Yarn) -> Entries:
    entries = {"rope_type": "yarn", **asdict(yarn)}
    if yarn.mscale and yarn.mscale_all_dim:
        return entries
    # Unless both are set, transformers takes `mscale` to be 1 and `mscale_all_dim` to be 0.
    gain = _magnitude(yarn.factor, yarn.mscale) / _magnitude(yarn.factor, yarn.mscale_all_dim)
    entries = {key: value for key, value in entries.items() if value or not key.startswith("mscale")}
    return entries if gain == _magnitude(yarn.factor) else {**entries, "attention_factor": gain}


def _read_yarn(rope: Entries, longest: int) -> Yarn | None:
    original, gain = rope["original_max_position_embeddings"], rope.get("attention_factor")
    factor = float(rope.get("factor") or longest / original)
    if factor <= 1:
        if factor < 1 or gain not in (None, 1):
            refuse("factor", factor, "YaRN that lengthens the context")
        return None
    mscale, all_dim = rope.get("mscale"), float(rope.get("mscale_all_dim") or 0)
    if gain is not None or not (mscale and all_dim):
        wanted = (_magnitude(factor) if gain is None else gain) * _magnitude(factor, all_dim)
        mscale = round((wanted - 1) / (0.1 * math.log(factor)), 10)
    betas = float(rope.get("beta_fast") or 32), float(rope.get("beta_slow") or 1)
    return Yarn(factor, original, *betas, rope.get("truncate", True), float(mscale), all_dim)


def _read_rotary(config: Any, may_be_partial: bool = False) -> Entries:
    rope = config.rope_parameters
    fields = {"rotary_base": rope["rope_theta"], "rotary_percent": rope.get("partial_rotary_factor", 1.0)}
    if fields["rotary_percent"] != 1 and not may_be_partial:
        raise DirgeoError(
            f"{config.model_type} models have no partial_rotary_factor. Remove it from the config."
        )
    match rope.get("rope_type", "default"):
        case "default":
            return fields
        case "linear":
            return {**fields, "rotary_seq_len_interpolation_factor": rope["factor"]}
        case "llama3":
            for key, value in LLAMA3_CONSTANTS.items():
                if rope[key] != value:
                    refuse(key, rope[key], value)
            return {**fields, "rope_scaling_factor": rope["factor"]}
        case "yarn":
            return {**fields, "yarn": _read_yarn(rope, config.max_position_embeddings)}
    supported = "default, linear, llama3 and yarn in a form that matches transformers"
    return refuse("rope_type", rope["rope_type"], supported)


def partial_rotary(base_key: str = "rope_theta", percent_key: str = "partial_rotary_factor") -> ConfigRule:
    """Make the rule of a family that can rotate only the first channels of a head."""
    return ConfigRule(
        lambda model: {
            base_key: float(model.rotary_base or 10000),
            percent_key: float(model.rotary_percent),
            "rope_scaling": _write_scaling(model),
        },
        partial(_read_rotary, may_be_partial=True),
    )


# These are the keys of published models. Given only `rope_parameters`, transformers 4 would use its defaults.
ROTARY = ConfigRule(
    lambda model: {"rope_theta": float(model.rotary_base or 10000), "rope_scaling": _write_scaling(model)},
    _read_rotary,
)
