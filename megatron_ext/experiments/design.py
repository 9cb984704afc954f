"""Define what a user asks of an A/B: its arms, sizes, seeds, rates and trunk, and refuse what cannot work."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.locate import RELEASE, iteration_of, save_folder, tracked_folder
from ..edit_flags import FLAGS as EDIT_FLAGS
from ..errors import DirgeoError, explaining
from ..geometry.edit import NONE, TRAINING_SITES, Edit
from .flags import OWN_FLAGS, SITE, Flags

RAMP, PRETRAINED = "--dirgeo-ramp-steps", "--pretrained-checkpoint"
OF_THE_EDIT = [f"--dirgeo-{flag}" for flag in EDIT_FLAGS.values()]
_NAME = re.compile(r"\w[\w+-]{0,99}")  # no dot, so that it is never the name of the report's files


class PlannedArm(NamedTuple):
    name: str
    flags: list[str]
    is_named: bool

    @classmethod
    def of_sites(cls, sites: str) -> "PlannedArm":
        """Read a value of --sites, whose several sites are joined by +."""
        return cls(sites, [SITE, *sites.split("+")], False)

    @classmethod
    def parse(cls, text: str) -> "PlannedArm":
        return cls(*named_flags(text, "--arm", "qk-norm='--qk-layernorm'"), True)

    @property
    def sites(self) -> list[str]:
        return Flags(self.flags).values(SITE) or [NONE]


def named_flags(text: str, option: str, example: str) -> tuple[str, list[str]]:
    """Read NAME='FLAGS'."""
    name, equals, flags = text.partition("=")
    with explaining(f"Cannot split the flags of {option} {name} by shell rules", kinds=(ValueError,)):
        words = shlex.split(flags)
    if not (equals and _NAME.fullmatch(name) and (not words or words[0].startswith("--"))):
        raise DirgeoError(
            f"{option} needs the form NAME='FLAGS', but got {text}. Example: {option} {example}. A name has "
            "letters, digits, _, + and -, and the flags may be empty."
        )
    return name, words


class Trunk(NamedTuple):
    """What the runs branch from. An import is at step 0, and has only weights."""

    root: Path
    step: int
    is_step_named: bool = False


@dataclass(frozen=True)
class Design:
    output: Path
    arms: Sequence[PlannedArm]
    flags: Sequence[str]
    seeds: int = 3
    rates: Sequence[float] = ()
    branch_from: Path | None = None
    ramp_steps: Sequence[int] = (0,)
    sizes: Sequence[tuple[str, list[str]]] = ()
    """The name and the flags of each size."""

    def __post_init__(self) -> None:
        for mistake in self._mistakes():
            raise DirgeoError(mistake)

    def _mistakes(self) -> Iterator[str]:
        shared = Flags(self.flags)
        for arm in self.arms:
            if Edit(arm.sites).is_for_analysis_only:
                yield f"{'+'.join(arm.sites)} cannot be trained. Choose from {', '.join(TRAINING_SITES)}."
            details = [x for x in OF_THE_EDIT if x in Flags(arm.flags) and x != SITE]
            if details and arm.sites == [NONE]:
                yield (
                    f"--arm {arm.name} has {details[0]} and no site, "
                    f"so it would edit nothing. Add {SITE} to it."
                )
        if len({arm.name if arm.is_named else Edit(arm.sites) for arm in self.arms}) < max(len(self.arms), 2):
            yield (
                "An A/B needs two or more different arms. Pass --sites none value-full, for example, or "
                "pass --arm twice."
            )
        if self.seeds < 1 or min(self.ramp_steps) < 0 or not all(0 < rate < math.inf for rate in self.rates):
            yield "--seeds and --lr must be above 0. --ramp-steps must be 0 or more."
        if not self.flags:
            yield "The runs need Megatron's flags. Put them last, after a separate --."
        if SITE in shared:
            yield f"dirgeo ab sets {SITE} itself. Choose the arms with --sites or --arm."
        if RAMP in shared:
            yield f"dirgeo ab sets {RAMP} itself. Pass --ramp-steps before the --."
        owners = [*(("--arm", x.name, x.flags) for x in self.arms), *(("--size", *x) for x in self.sizes)]
        if len(dict(self.sizes)) < len(self.sizes):
            yield "Two --size options have the same name. Rename one."
        if self.sizes and self.branch_from:
            yield (
                "A run that branches from a checkpoint keeps that checkpoint's model size. Drop --size or "
                "--branch-from."
            )
        yield from (
            f"--size {name} has {SITE}. Move that flag to an arm."
            for name, x in self.sizes
            if SITE in Flags(x)
        )
        for flags in (shared, *(Flags(words) for *_, words in owners)):
            yield from (f"dirgeo ab sets {x} itself. {OWN_FLAGS[x]}." for x in OWN_FLAGS if x in flags)
        taken = {"--seed": "--seeds"} | ({"--lr": "--lr"} if self.rates else {})
        taken |= {RAMP: "--ramp-steps"} if any(self.ramp_steps) else {}
        for (option, name, words), flag in product(owners, taken):
            if flag in Flags(words):
                yield (
                    f"{option} {name} has {flag}, but `dirgeo ab` sets that flag itself, from its own "
                    f"option {taken[flag]}. Drop the flag."
                )
        if self.trunk and self.trunk.step and self.rates:
            yield (
                "A run that branches from a checkpoint keeps that checkpoint's learning rate schedule. "
                "Drop --lr or --branch-from."
            )
        if self.trunk and PRETRAINED in shared:
            yield f"--branch-from and {PRETRAINED} both set the initial weights. Drop one."
        if any(self.ramp_steps) and not (self.trunk or PRETRAINED in shared):
            yield (
                "--ramp-steps gradually changes the edit of a checkpoint, and you gave no checkpoint. Pass "
                "--branch-from, or drop --ramp-steps."
            )

    @cached_property
    def trunk(self) -> Trunk | None:
        if self.branch_from is None:
            return None
        root = save_folder(self.branch_from.resolve())
        if root.name.startswith("iter_") and root.is_dir():
            return Trunk(root.parent, iteration_of(root), True)
        if root.name == RELEASE and tracked_folder(root.parent) == root:
            root = root.parent
        if (folder := tracked_folder(root)) is None:
            raise DirgeoError(
                f"--branch-from {self.branch_from} holds no checkpoint. Pass a run's --save folder, or the "
                "output of `dirgeo import`."
            )
        return Trunk(root, 0 if folder.name == RELEASE else iteration_of(folder))

    @property
    def baseline(self) -> str:
        """The first arm. If all arms come from --sites and include `none`, then `none`, in any position."""
        by_sites = not any(arm.is_named for arm in self.arms)
        return NONE if by_sites and any(arm.name == NONE for arm in self.arms) else self.arms[0].name
