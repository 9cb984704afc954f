"""Record where a run comes from and how far it has come. Every checkpoint holds this in its arguments.

Runs and launches are identified by ids, which stay the same when a folder moves or is copied.
"""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..digests import digest_of, sampled_digest
from ..formats import HISTORY

HISTORY_KEY = "dirgeo_history"
START_FLAGS = ("finetune", "ckpt_step", "override_ckpt_iteration", "no_load_optim", "no_load_rng")
"""These flags say how to read one checkpoint, so a launch that repeats them must not apply them again."""
_FILES_SAMPLED = 4


class Ancestor(NamedTuple):
    """A checkpoint of another run, from which a run began."""

    run: str
    step: int
    weights_only: bool


class Change(NamedTuple):
    """A setting that a launch has changed after `step`."""

    step: int
    name: str
    old: Any
    new: Any


@dataclass(frozen=True)
class History:
    run: str
    """The run's id, which all checkpoints in one --save folder share. A branch or fine-tune gets a new id."""
    launch: str | None = None
    """The launch that saved the checkpoint. None for an earlier release, an import or stock Megatron."""
    resumed: str | None = None
    """The launch that saved the checkpoint from which `launch` resumed."""
    ancestors: tuple[Ancestor, ...] = ()
    """The parent comes last."""
    changes: tuple[Change, ...] = ()
    tokens_before: int = 0
    samples_before: int = 0
    """The counts at which `launch` began. Earlier samples may have had another length."""
    start_flags: Mapping[str, Any] = field(default_factory=dict)
    """The `START_FLAGS` that were passed to `launch`."""
    wandb: tuple[str | None, str | None] | None = None
    """The id in Weights & Biases that the flags asked for, and the one that the run has."""

    def tokens_at(self, samples: int, sequence_length: int) -> int:
        """Count the tokens that the run had trained on, when Megatron's count of samples was `samples`."""
        return self.tokens_before + (samples - self.samples_before) * sequence_length

    def to_dict(self) -> dict[str, Any]:
        lists = {name: [list(entry) for entry in getattr(self, name)] for name in ("ancestors", "changes")}
        return HISTORY.stamp(asdict(self) | lists)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "History":
        history = cls(**HISTORY.upgrade(stored, "The run's history"))
        return replace(
            history,
            ancestors=tuple(Ancestor(*entry) for entry in history.ancestors),
            changes=tuple(Change(*entry) for entry in history.changes),
            wandb=history.wandb and (history.wandb[0], history.wandb[1]),
        )


def history_of(folder: Path, arguments: Namespace | None) -> History:
    """Return the history of an iteration folder, whose saved arguments are given.

    A checkpoint from an earlier release, from an import or from stock Megatron has none. It gets an id that
    all checkpoints of its run share.
    """
    saved = vars(arguments) if arguments else {}
    if stored := saved.get(HISTORY_KEY):
        return History.from_dict(stored)
    if saved.get("save"):
        run = digest_of([str(saved.get(name)) for name in ("save", "seed", "num_layers", "hidden_size")])
    else:
        tensors = sorted([*folder.glob("*.distcp"), *folder.glob("mp_rank_*/*.pt")])
        run = digest_of([sampled_digest(path) for path in tensors[:_FILES_SAMPLED]])
    return History(run, start_flags=start_flags_in(saved))


def start_flags_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: arguments.get(name) for name in START_FLAGS}
    return {name: value for name, value in given.items() if value is not None and value is not False}
