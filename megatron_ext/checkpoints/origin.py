"""Record an imported model's metadata, so that an export can restore it after any amount of training.

An import keeps it in the saved arguments, and every later run copies it to its own run_config.yaml.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ..formats import ORIGIN
from .run_config import stored_metadata

ORIGIN_KEY = "dirgeo_origin"


@dataclass(frozen=True)
class Origin:
    model_type: str
    ids: dict[str, Any]
    """The special ids of config.json."""
    generation: dict[str, Any] | None
    """generation_config.json, if there was one."""
    special_tokens: dict[str, list[Any]]
    """Each role in the tokenizer, such as `eos_token` -> its text and its id."""
    card: dict[str, Any]
    """What an export's model card inherits: the base model and its licence."""
    context: int | None = None
    """The positions that the imported model was trained on, if that is known."""

    def to_dict(self) -> dict[str, Any]:
        return ORIGIN.stamp(asdict(self))


def recorded_origin(
    run_config: dict[str, Any] | None, saved_arguments: Callable[[], object]
) -> Origin | None:
    """Return the origin of a checkpoint's weights, or None if they were never imported."""
    stored = (
        stored_metadata(run_config, ORIGIN_KEY)
        if run_config
        else getattr(saved_arguments(), ORIGIN_KEY, None)
    )
    return Origin(**ORIGIN.upgrade(stored, "The record of the imported model")) if stored else None
