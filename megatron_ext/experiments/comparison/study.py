"""Judge every arm of a set of runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...errors import DirgeoError
from ...settings.table import SETTINGS
from ..overheads import Overheads
from ..runs import Run
from .accounting import Account
from .arms import Arm, arms_of
from .cost import Cost
from .differences import FIRST_WEIGHTS, VALIDATION_SET
from .paired import Contrast, Paired
from .verdict import Verdict, verdict_on


@dataclass(frozen=True)
class ArmResult:
    """The result of one arm. A baseline uses the figures of the comparison in which it has the most pairs."""

    arm: Arm
    contrast: Contrast
    account: Account

    @property
    def runs(self) -> dict[int, Run]:
        """The runs that are compared, by their seeds."""
        return self.contrast.compared[self.arm]

    @property
    def against(self) -> Contrast | None:
        return self.contrast if self.arm.baseline else None

    @cached_property
    def steps(self) -> dict[int, float]:
        return self.contrast.steps(self.arm)

    def loss(self, tokens: float | None = None) -> Paired | None:
        return self.contrast.mean_loss(self.arm, tokens)

    def difference_at_baselines_rate(self) -> Paired | None:
        contrast = self.contrast
        base = contrast.compared[contrast.baseline]
        own = contrast.choices[self.arm].at({seed: run.rate for seed, run in base.items()})
        return contrast.loss_difference(pairs=contrast.paired(own, base)) if self.against else None


@dataclass(frozen=True)
class Judged(ArmResult):
    """An arm that has a baseline."""

    cost: Cost
    verdict: Verdict


def check_ignored(names: Collection[str]) -> None:
    if unknown := sorted({*names} - {*SETTINGS, VALIDATION_SET, FIRST_WEIGHTS}):
        raise DirgeoError(
            f"--ignore-setting {unknown[0]} is not one of Megatron's settings. Check its spelling."
        )


class Study:
    def __init__(
        self, runs: Sequence[Run], overheads: Overheads | None = None, ignored: Collection[str] = ()
    ) -> None:
        """`ignored` lists settings that the user knows to make no difference."""
        if not any(run.has_trained for run in runs):
            first = max(runs, key=lambda run: run.is_running)
            raise DirgeoError(
                f"No run has logged a training step: {first.folder} {first.progress()}. {first.cause}"
            )
        check_ignored([name for name in ignored if not any(name in run.settings for run in runs)])
        runs = [replace(run, ignored=frozenset(ignored)) for run in runs] if ignored else runs
        self.runs = runs
        self.unknown = [run for run in runs if run.seed is None]
        self.arms = arms_of([run for run in runs if run.seed is not None])
        overheads = overheads or Overheads()
        overheads.check_names([name for arm in self.arms if arm.baseline for name in arm.aliases])
        self.judged = [self._judge(arm, overheads) for arm in self.arms if arm.baseline]
        by_arm = {result.arm: result for result in self.judged}
        self.results = [by_arm.get(arm) or self._baseline(arm) for arm in self.arms]

    def _judge(self, arm: Arm, overheads: Overheads) -> Judged:
        contrast = Contrast(arm)
        account = Account(contrast, self.unknown)
        cost = Cost(contrast, overheads, account.differs_only_in_edit)
        return Judged(arm, contrast, account, cost, verdict_on(contrast, cost, account))

    def _baseline(self, arm: Arm) -> ArmResult:
        own = [result for result in self.judged if result.arm.baseline is arm]
        if view := max(own, key=lambda result: len(result.contrast.pairs), default=None):
            return ArmResult(arm, view.contrast, view.account)
        return ArmResult(arm, contrast := Contrast(arm), Account(contrast, self.unknown))

    @property
    def baselines(self) -> list[ArmResult]:
        return [result for result in self.results if not result.arm.baseline]

    def compared_with(self, baseline: ArmResult) -> list[Judged]:
        return [result for result in self.judged if result.arm.baseline is baseline.arm]
