"""Name what an A/B's folder and a run's folder hold, and store the list of planned runs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..errors import explaining
from ..files import staged
from ..formats import EXPERIMENT

PLAN = "ab.json"
TENSORBOARD, CHECKPOINTS, EXPORT, ZERO_SHOT = "tensorboard", "checkpoints", "hf", "zero-shot.json"
LOG = "train.log"
STOPPED_BY_NAN = "stopped-by-nan"
"""A file that dirgeo 0.1.0 left in a run that Megatron ended for that reason."""


@dataclass(frozen=True)
class Entry:
    """One planned run."""

    arm: str
    arm_flags: list[str]
    seed: int
    rate: float | None
    ramp_steps: int
    is_named: bool
    """False for an arm of --sites, which is named after its edit."""
    key: str
    """Random. It keeps apart what runs write outside the A/B's folder."""
    size: str | None = None
    size_flags: list[str] = field(default_factory=list)


@dataclass
class Plan:
    """The content of `ab.json`."""

    flags: list[str]
    trunk: str | None
    """The folder of checkpoints that the runs branch from."""
    sweeps: bool
    step: int | None
    """The trunk's step. It stays, though the trunk may train on."""
    baseline: str | None = None
    runs: dict[str, Entry] = field(default_factory=dict)
    """By the names of their folders."""

    @classmethod
    def read(cls, folder: Path) -> "Plan | None":
        path = folder / PLAN
        if not path.is_file():
            return None
        with explaining(
            f"{path} is damaged", "Restore it.", (ValueError, KeyError, TypeError, AttributeError)
        ):
            stored = EXPERIMENT.upgrade(json.loads(path.read_bytes()), path)
            if "flags" not in stored:  # 0.1.0 emptied the file after a mistake in the flags
                return None
            stored["runs"] = {name: Entry(**run) for name, run in stored["runs"].items()}
            return cls(**stored)

    def write(self, folder: Path) -> None:
        with staged(folder / PLAN, overwrite=True) as draft:
            draft.write_text(json.dumps(EXPERIMENT.stamp(asdict(self)), indent=2) + "\n")
