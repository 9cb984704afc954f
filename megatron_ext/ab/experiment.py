"""Define an A/B: its runs, their flags, and the record that keeps other runs out of its folder."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..analysis.comparison.runs import CHECKPOINTS, TENSORBOARD
from ..checkpoints.locate import iteration_of, tracked_folder
from ..errors import DirgeoError, explaining
from ..files import check_writable, staged
from ..formats import EXPERIMENT
from ..geometry.edit import TRAINING_SITES, Edit

RECORD = "ab.json"
FIRST_SEED = 1234  # Megatron's default
# Flag that each run gets from the experiment -> what to do in its place.
_OWN_FLAGS = {
    "--dirgeo-site": "Name the arms with --sites",
    **dict.fromkeys(("--save", "--tensorboard-dir"), "Each run gets its own in --output"),
    **dict.fromkeys(("--load", "--ckpt-step", "--dirgeo-change-edit"), "To branch a run, pass --branch-from"),
    "--dirgeo-ramp-steps": "Pass --ramp-steps before the --",
    **dict.fromkeys(("--wandb-run-id", "--wandb-save-dir"), "The runs cannot share one"),
}


class PlannedRun(NamedTuple):
    folder: Path
    flags: list[str]


@dataclass(frozen=True)
class Experiment:
    output: Path
    sites: Sequence[str]
    """One for each arm. An arm's several sites are joined by +."""
    flags: Sequence[str]
    seeds: int = 3
    rates: Sequence[float] = ()
    branch_from: Path | None = None
    ramp_steps: Sequence[int] = (0,)

    def __post_init__(self) -> None:
        for site in self.sites:
            if Edit(site.split("+")).is_for_analysis_only:
                raise DirgeoError(f"{site} cannot be trained. Choose from {', '.join(TRAINING_SITES)}.")
        if len({Edit(site.split("+")) for site in self.sites}) < max(len(self.sites), 2):
            raise DirgeoError("--sites needs two or more different arms, such as: none value-full.")
        if (
            self.seeds < 1
            or min(self.ramp_steps) < 0
            or not all(0 < rate < float("inf") for rate in self.rates)
        ):
            raise DirgeoError("--seeds and --lr must be above 0, and --ramp-steps 0 or more.")
        if not self.flags:
            raise DirgeoError("The runs need Megatron's flags. Give them last, after a -- of its own.")
        for flag in (flag for flag in _OWN_FLAGS if self.value_of(flag) is not None):
            raise DirgeoError(f"dirgeo ab sets {flag} itself. {_OWN_FLAGS[flag]}.")
        if self.branch_from and self.rates:
            raise DirgeoError("A branch keeps the schedule of its checkpoint. Drop --lr or --branch-from.")
        if any(self.ramp_steps) and not (self.branch_from or self.value_of("--pretrained-checkpoint")):
            raise DirgeoError("--ramp-steps starts from a checkpoint's edit. Pass --branch-from, or drop it.")

    def value_of(self, flag: str) -> str | None:
        """Return what follows the last use of one of Megatron's flags, or None if it is not given."""
        words = [
            part for word in self.flags for part in (word.split("=", 1) if word.startswith("--") else [word])
        ]
        return next(
            (after for word, after in reversed([*zip(words, [*words[1:], ""], strict=True)]) if word == flag),
            None,
        )

    def open(self) -> list[PlannedRun]:
        """Make the folder or check that it is this experiment's, and list the runs, seed by seed.

        More seeds, sites, rates and ramps can be added to a folder later.
        """
        path, trunk = self.output / RECORD, self._trunk()
        wanted = {"flags": list(self.flags), "trunk": trunk and str(trunk[0]), "sweeps": bool(self.rates)}
        with explaining(f"{path} is damaged", "Choose another --output.", (ValueError, KeyError)):
            stored = EXPERIMENT.upgrade(json.loads(path.read_bytes()), path) if path.exists() else {}
            if stored:
                named_step = trunk[1] if trunk and trunk[0] != self._given_checkpoints() else None
                self._refuse_to_mix(stored, wanted, named_step)
        if not stored:
            check_writable(path)
            stored = {**wanted, "step": trunk and trunk[1]}  # which stays, though the trunk may train on
            with staged(path, overwrite=True) as draft:
                draft.write_text(json.dumps(EXPERIMENT.stamp(stored), indent=2) + "\n")
        with explaining("--seed takes a whole number", kinds=(ValueError,)):
            first = int(self.value_of("--seed") or FIRST_SEED)
        rates: list[float | None] = [*self.rates] or [None]
        combinations = product(range(first, first + self.seeds), rates, self.sites, self.ramp_steps)
        runs = (self._run(*each, first, stored["step"]) for each in combinations)
        return list({run.folder: run for run in runs}.values())

    def forget(self) -> None:
        """Let the folder take other flags."""
        (self.output / RECORD).write_text(json.dumps(EXPERIMENT.stamp({})) + "\n")

    def _trunk(self) -> tuple[Path, int] | None:
        """Return the folder of checkpoints to branch from, and its latest or named step."""
        if self.branch_from is None:
            return None
        root = self._given_checkpoints()
        if root.name.startswith("iter_") and root.is_dir():
            return root.parent, iteration_of(root)
        if (folder := tracked_folder(root)) is None or not iteration_of(folder):
            raise DirgeoError(
                f"--branch-from {self.branch_from} holds no checkpoint of a run. Give its --save folder."
            )
        return root, iteration_of(folder)

    def _given_checkpoints(self) -> Path:
        assert self.branch_from
        given = self.branch_from.resolve()
        return given / CHECKPOINTS if (given / CHECKPOINTS).is_dir() else given

    def _refuse_to_mix(self, stored: dict, wanted: dict, named_step: int | None) -> None:
        old, new = stored["flags"], wanted["flags"]
        changes = [
            # With the word before, which is a changed value's flag.
            f"{shlex.join(old[max(i - 1, 0) : j])} is now {shlex.join(new[max(k - 1, 0) : m])}"
            for kind, i, j, k, m in SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
            if kind != "equal"
        ]
        changes += ["--branch-from differs"] * (
            stored["trunk"] != wanted["trunk"] or named_step not in (None, stored["step"])
        )
        changes += ["--lr was added or dropped"] * (stored["sweeps"] != wanted["sweeps"])
        if changes:
            raise DirgeoError(
                f"{self.output} holds runs with other flags: {'; '.join(changes)}.\n"
                f"Choose another --output, or give the flags that {self.output / RECORD} lists."
            )

    def _run(
        self, seed: int, rate: float | None, site: str, ramp: int, first_seed: int, step: int | None
    ) -> PlannedRun:
        ramp = 0 if site == "none" else ramp
        parts = site, rate and f"lr{rate!r}", ramp and f"ramp{ramp}", seed != first_seed and f"seed{seed}"
        folder = self.output.absolute() / "-".join(str(part) for part in parts if part)
        trunk = self._trunk()
        own = {
            "--seed": seed,
            "--lr": rate,
            "--dirgeo-ramp-steps": ramp or None,
            "--save": folder / CHECKPOINTS,
            "--load": trunk[0] if trunk else folder / CHECKPOINTS,
            "--ckpt-step": step,
            "--tensorboard-dir": folder / TENSORBOARD,
            "--data-cache-path": None if self.value_of("--data-cache-path") else folder / "data-cache",
            "--wandb-exp-name": (name := self.value_of("--wandb-exp-name")) and f"{name}-{folder.name}",
        }
        pairs = [str(word) for pair in own.items() if pair[1] is not None for word in pair]
        switches = ["--log-timers-to-tensorboard", *(["--dirgeo-change-edit"] if trunk else [])]
        return PlannedRun(folder, [*self.flags, *pairs, *switches, "--dirgeo-site", *site.split("+")])
