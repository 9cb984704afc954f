"""Account for every run of an arm and its baseline: which are incomplete or missing, and how they differ."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from ...settings.definition import Difference
from ..runs import Run
from .arms import Arm
from .differences import differences, moves_the_loss, of_measured_text, pair_differences, undeclared
from .paired import SAME_LENGTH, Contrast

_SWEPT = ("lr", "min_lr")


class Fault(Enum):
    """Why a run's last loss is missing or in doubt."""

    DIVERGED = auto()
    UNFINISHED = auto()
    OVERFITTED = auto()
    NO_LOSS = auto()
    SHORTER = auto()


class Gap(NamedTuple):
    """Seeds or rates that an arm lacks: other runs have them, but this arm has no folder for them."""

    arm: Arm
    seeds: Sequence[int] = ()
    rates: Sequence[float] = ()


class Mismatch(NamedTuple):
    run: Run
    other: Run
    differences: list[Difference]


class Account:
    """Lists the faults and differences of the runs in one comparison.

    `unknown` are runs that logged too little to identify their arm, and so may belong to any arm.
    """

    def __init__(self, contrast: Contrast, unknown: Sequence[Run] = ()) -> None:
        self.contrast = contrast
        self.runs = sorted([*contrast.runs, *unknown], key=lambda run: str(run.folder))
        self.longest = max(map(contrast.reach, contrast.runs))
        """The most tokens at which any run has a loss."""
        self._pairs = list(contrast.pairs.values()) or [(contrast.arm.example, contrast.baseline.example)]
        self._swept = _SWEPT if contrast.is_sweep else ()

    @cached_property
    def _found(self) -> list[Mismatch]:
        return [
            Mismatch(run, base, [x for x in pair_differences(run, base) if x.name not in self._swept])
            for run, base in self._pairs
        ]

    @cached_property
    def mismatches(self) -> list[Mismatch]:
        """The pairs that differ in a way that their arms did not declare."""
        found = (x._replace(differences=undeclared(x.differences, _declared_flags(x))) for x in self._found)
        return [x for x in found if x.differences]

    @cached_property
    def confounders(self) -> list[str]:
        """The names of the undeclared differences that can move the loss."""
        return sorted(
            {x.name for each in self.mismatches for x in each.differences if moves_the_loss(x, each.run)}
        )

    @cached_property
    def other_text(self) -> list[str]:
        """The names of the differences in the tokens that are measured. No arm may declare these."""
        found = (of_measured_text(each.differences, each.run, each.other) for each in self._found)
        return sorted({x.name for each in found for x in each})

    @cached_property
    def differs_only_in_edit(self) -> bool:
        return not any(x.name not in _SWEPT for each in self._found for x in each.differences)

    @cached_property
    def ignored(self) -> list[str]:
        """The settings that differ, and that the user has asked to ignore."""
        first = self.contrast.arm.example
        if not first.ignored:
            return []
        found = [x for pair in self._pairs for x in pair_differences(*pair, with_ignored=True)]
        found += [x for run in self.runs for x in differences(run, first, with_ignored=True)]
        return sorted(first.ignored & {x.name for x in found})

    @cached_property
    def faults(self) -> dict[Run, Fault]:
        return {run: fault for run in self.runs if (fault := self._fault(run))}

    def _fault(self, run: Run) -> Fault | None:
        contrast = self.contrast
        if run.has_diverged:
            return Fault.DIVERGED
        if not run.is_finished:
            return Fault.UNFINISHED
        if run.has_validation_risen:
            return Fault.OVERFITTED
        if run not in contrast.points:
            return Fault.NO_LOSS
        if contrast.reach(run) < SAME_LENGTH * self.longest or contrast.loss(run) is None:
            return Fault.SHORTER
        return None

    @property
    def unfinished(self) -> list[Run]:
        return [run for run, fault in self.faults.items() if fault is Fault.UNFINISHED]

    def gaps(self) -> Iterator[Gap]:
        seeds = sorted({run.seed for run in self.contrast.runs if run.seed is not None})
        for side in dict.fromkeys(self.contrast.sides):
            for rate, runs in side.by_rate.items():
                if lacking := [seed for seed in seeds if seed not in runs]:
                    yield Gap(side, lacking, [rate] if side.is_sweep else [])
        arm, baseline = self.contrast.sides
        for side, other in ((arm, baseline), (baseline, arm)) if self.contrast.is_sweep else ():
            if rates := [rate for rate in other.by_rate if rate not in side.by_rate]:
                yield Gap(side, rates=rates)

    def within_arms(self) -> Iterator[Mismatch]:
        """Yield the runs that differ in more than the seed from the first run of their arm."""
        for side in dict.fromkeys(self.contrast.sides):
            for run in (run for run in side.runs if run is not side.example):
                found = differences(run, side.example)
                if found := [x for x in found if not (side.is_sweep and x.name in _SWEPT)]:
                    yield Mismatch(run, side.example, found)


def _declared_flags(pair: Mismatch) -> list[str]:
    """Return the flags of both arms, if one `dirgeo ab` has planned the two runs."""
    run, base = pair.run, pair.other
    if run.entry and base.entry and run.folder.absolute().parent == base.folder.absolute().parent:
        return [*run.entry.arm_flags, *base.entry.arm_flags]
    return []
