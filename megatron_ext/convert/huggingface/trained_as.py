"""Record in config.json where an export differs from its trained model, and say so in words."""

from dataclasses import replace
from typing import Any

from ...errors import DirgeoError
from ...families.common.architecture import BIASES, Architecture
from ...formats import TRAINED_AS
from ...matching.choice import Match
from ...matching.differences import REFITTED, refitted_fields

KEY = "dirgeo_trained_as"
_NOTES = {
    **dict.fromkeys(BIASES, "has biases that the checkpoint does not. They are zeros."),
    "num_query_groups": "has no grouped queries, so each head has a copy of its key and value.",
    "moe_router_enable_expert_bias": "has an expert bias, which the checkpoint does not. It is zeros.",
    "moe_shared_expert_intermediate_size": "needs a shared expert, or a larger one. What is added is zeros.",
    "moe_shared_expert_gate": "gates its shared expert. The gate is zeros, and that expert is doubled.",
    "softmax_type": "has learnt sinks. They are zeros, which is the off-by-one softmax.",
    "q_lora_rank": "has a query norm only with a rank. The rank is the model's width, through an identity.",
    "latent_norm_epsilon": "fixes its latent norms' epsilon at 1e-6. Their inputs are scaled to match.",
}


def config_entry(match: Match) -> dict[str, Any]:
    fields = {name: getattr(match.trained, name) for name in refitted_fields(match.trained, match.held)}
    return {KEY: TRAINED_AS.stamp({"fields": fields})} if fields else {}


def notes(match: Match) -> list[str]:
    fields = refitted_fields(match.trained, match.held)
    return list(dict.fromkeys(f"{match.family.name} {_NOTES[name]}" for name in _NOTES if name in fields))


def trained_architecture(config: Any, stored: Architecture) -> Architecture:
    """Return the model that was exported, or `stored` if its config has no such record."""
    if (record := getattr(config, KEY, None)) is None:
        return stored
    fields = (
        TRAINED_AS.upgrade(record, f"{KEY} in config.json").get("fields") if "version" in record else None
    )
    if not isinstance(fields, dict) or fields.keys() - REFITTED.keys():
        raise DirgeoError(f"{KEY} in config.json is damaged. Remove it: the model is whole without it.")
    return replace(stored, **fields)
