"""Define the file names in an A/B's folder and in a run's folder, and store the list of planned runs."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import explaining
from ..files import staged
from ..formats import EXPERIMENT
from .ladder.reach import Target
from .overheads import Overheads

PLAN = "ab.json"
TENSORBOARD, EXPORT, ZERO_SHOT = "tensorboard", "hf", "zero-shot.json"
LOG = "train.log"
STOPPED_BY_NAN = "stopped-by-nan"
"""A file that dirgeo 0.1.0 left in a run's folder if Megatron stopped the run because of a NaN."""


@dataclass(frozen=True)
class RunEntry:
    """One planned run."""

    arm: str
    arm_flags: list[str]
    seed: int
    rate: float | None
    ramp_steps: int
    is_named: bool
    """False for an arm of --sites, which is named after its edit."""
    key: str
    """A random string that keeps the runs' paths distinct, where they write outside the A/B's folder."""
    size: str | None = None
    size_flags: list[str] = field(default_factory=list)
    tokens: int | None = None
    flops_per_token: float | None = None
    """`tokens` and `flops_per_token` are None if the flags did not determine them."""
    is_queued: bool = False
    """Whether a Slurm job was printed for it, which may start at any time."""

    @property
    def kind(self) -> tuple[object, ...]:
        """The same for the runs that differ only in their seed."""
        return self.size, self.arm, self.rate, self.ramp_steps


@dataclass(frozen=True)
class Reporting:
    """The options of a report."""

    overheads: Overheads = field(default_factory=Overheads)
    ignored: Sequence[str] = ()
    """The settings that the user knows to make no difference."""
    target: Target | None = None
    remarks: Sequence[str] = ()

    @property
    def target_or_default(self) -> Target:
        return self.target or Target()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Reporting":
        target = stored["target"] and Target(**stored["target"])
        return cls(Overheads(**stored["overheads"]), stored["ignored"], target, stored["remarks"])

    def completed_by(self, folders: Iterable[Path]) -> "Reporting":
        """Fill in the unset options from those that `dirgeo ab` stored for these folders or their runs."""
        homes = dict.fromkeys(home for folder in folders for home in (folder, folder.absolute().parent))
        found = self
        for stored in (plan.reporting for plan in map(Plan.read, homes) if plan):
            found = Reporting(
                overheads=stored.overheads.as_fallback_of(found.overheads),
                ignored=list(dict.fromkeys([*found.ignored, *stored.ignored])),
                target=found.target or stored.target,
                remarks=found.remarks or stored.remarks,
            )
        return found


@dataclass
class Plan:
    """The content of `ab.json`."""

    flags: list[str]
    trunk: str | None
    """The folder of checkpoints that the runs branch from."""
    sweeps: bool
    step: int | None
    """The trunk's step. It stays fixed, even if the trunk continues to train."""
    baseline: str | None = None
    runs: dict[str, RunEntry] = field(default_factory=dict)
    """By the names of their folders."""
    validation_tokens: int | None = 0
    """The value of --dirgeo-validation-tokens for every run. Earlier releases validated as if it were 0."""
    reporting: Reporting = field(default_factory=Reporting)
    """The report options of the last command. `dirgeo compare` reuses them."""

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
            stored["runs"] = {name: RunEntry(**run) for name, run in stored["runs"].items()}
            if "reporting" in stored:
                stored["reporting"] = Reporting.from_dict(stored["reporting"])
            return cls(**stored)

    def write(self, folder: Path) -> None:
        with staged(folder / PLAN, overwrite=True) as draft:
            draft.write_text(json.dumps(EXPERIMENT.stamp(asdict(self)), indent=2) + "\n")
