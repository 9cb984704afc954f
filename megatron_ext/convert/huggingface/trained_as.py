"""Record in config.json where an export differs from its trained model, and say so in words."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from ...checkpoints.history import Change, history_of
from ...errors import DirgeoError
from ...families.common.architecture import BIASES, Architecture
from ...formats import TRAINED_AS
from ...geometry.edit import Edit
from ...hf.as_trained import TRAINED_AS_KEY as KEY
from ...hf.as_trained import training_record
from ...matching.choice import Match
from ...matching.differences import REFITTED, refitted_fields
from ..megatron.checkpoint import Checkpoint

_NOTES = {
    **dict.fromkeys(BIASES, "has biases that the checkpoint does not. They are zeros."),
    "num_query_groups": "has no grouped queries, so each head has a copy of its key and value.",
    "moe_router_enable_expert_bias": "has an expert bias, which the checkpoint does not. It is zeros.",
    "moe_shared_expert_intermediate_size": "needs a shared expert, or a larger one. Added weights are 0.",
    "moe_shared_expert_gate": "gates its shared expert. The gate's weights are zeros, which halves the "
    "output, so the expert's output is doubled.",
    "softmax_type": "has learnt sinks. They are set to zero, which equals the off-by-one softmax.",
    "q_lora_rank": "has a query norm only after a down projection. So the export adds an identity "
    "projection, whose rank is the model's width.",
    "latent_norm_epsilon": "fixes its latent norms' epsilon at 1e-6. Their inputs are scaled to match.",
}


def record(match: Match, saved: Checkpoint) -> dict[str, Any]:
    """Return the entry of config.json that `hf.as_trained` and an import read."""
    fields = {name: getattr(match.trained, name) for name in refitted_fields(match.trained, match.held)}
    entries: dict[str, Any] = {"step": saved.iteration} if saved.iteration else {}
    if (context := _trained_context(saved)) and context < match.trained.max_position_embeddings:
        entries["context"] = context
    return {KEY: TRAINED_AS.stamp({"fields": fields, **entries})} if fields or entries else {}


def _trained_context(saved: Checkpoint) -> int | None:
    """Return the longest sequence that these weights were ever trained on, or None if that is unknown."""
    lengths = [change.old for change in _changes(saved) if change.name == "seq_length"]
    if saved.iteration:
        lengths.append(saved.arguments.get("seq_length"))
    if saved.origin:
        lengths.append(saved.origin.context)
    return max(lengths) if lengths and None not in lengths else None


def _changes(saved: Checkpoint) -> tuple[Change, ...]:
    return history_of(saved.folder, Namespace(**saved.arguments)).changes


def edit_history(saved: Checkpoint) -> str:
    """Say for the card which other edits the model was trained with, or return nothing."""
    switches = [
        f"It was trained {_under(Edit.from_dict(change.old))}, and from step {change.step + 1:,} on "
        f"{_under(Edit.from_dict(change.new))}."
        for change in _changes(saved)
        if change.name == "edit"
    ]
    return " ".join([*switches, _ramp_history(saved)]).strip()


def _under(edit: Edit) -> str:
    return "without an edit" if edit.is_none else f"with the edit `{edit}`"


def _ramp_history(saved: Checkpoint) -> str:
    ramp, step = saved.ramp, saved.iteration or 0
    if ramp is None or step <= ramp.after:
        return ""
    steps = f"from step {ramp.after + 1:,} to step {ramp.after + ramp.steps + 1:,}"
    if ramp.after < 0:  # the run's steps were renumbered after the ramp began
        steps = "before this run" if ramp.is_over_at(0) else f"until step {ramp.after + ramp.steps + 1:,}"
    if ramp.end.is_none:
        text = f"It was trained {_under(ramp.start)}, which was ramped out {steps}."
    else:
        text = f"It was trained {_under(ramp.start)}, until the edit `{ramp.end}` was ramped in {steps}."
    return text if ramp.is_over_at(step) else f"{text} This checkpoint was saved during that ramp."


def notes(match: Match) -> list[str]:
    fields = refitted_fields(match.trained, match.held)
    return list(dict.fromkeys(f"{match.family.name} {_NOTES[name]}" for name in _NOTES if name in fields))


def trained_architecture(config: Any, stored: Architecture) -> Architecture:
    """Return the model that was exported, or `stored` if its config has no such record."""
    fields = training_record(config).get("fields", {})
    if fields.keys() - REFITTED.keys():
        raise DirgeoError(f"{KEY} in config.json is damaged. Remove that key; the model does not need it.")
    return replace(stored, **fields)
