"""Judge every arm of a set of runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...errors import DirgeoError
from ...run_record import STEP_TIME
from ...settings.table import SETTINGS
from ..runs import Run
from .accounting import Account
from .arms import Arm, arms_of
from .cost import Cost, Overheads
from .paired import Contrast, Paired
from .verdict import Verdict, verdict_on


@dataclass(frozen=True)
class ArmResult:
    """One arm. A baseline is shown as the first arm that is held against it sees it."""

    arm: Arm
    contrast: Contrast
    cost: Cost | None = None
    verdict: Verdict | None = None
    """None for a baseline, as `cost` is."""

    @property
    def runs(self) -> dict[int, Run]:
        """Those that are compared, by their seeds."""
        return self.contrast.chosen[self.arm]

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
        base = contrast.chosen[contrast.baseline]
        own = contrast.choices[self.arm].at({seed: run.rate for seed, run in base.items()})
        return contrast.loss_difference(pairs=contrast.paired(own, base)) if self.against else None


def check_ignored(names: Collection[str]) -> None:
    if unknown := sorted({*names} - SETTINGS.keys()):
        raise DirgeoError(
            f"--ignore-setting {unknown[0]} is not one of Megatron's settings. Check its spelling."
        )


class Study:
    def __init__(
        self, runs: Sequence[Run], overheads: Overheads | None = None, ignored: Collection[str] = ()
    ) -> None:
        """`ignored` names settings that the user knows to make no difference."""
        if not any(run.has_trained for run in runs):
            first = runs[0]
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
        judged = {}
        for arm in (arm for arm in self.arms if arm.baseline):
            cost = Cost(contrast := Contrast(arm), overheads)
            judged[arm] = ArmResult(arm, contrast, cost, verdict_on(contrast, cost, self.unknown))
        self.results = []
        for arm in self.arms:
            views = [x.contrast for x in judged.values() if x.arm.baseline is arm]
            view = max(views, key=lambda x: bool(x.pairs), default=None)
            self.results.append(judged.get(arm) or ArmResult(arm, view or Contrast(arm)))

    @property
    def families(self) -> list[list[ArmResult]]:
        """Each baseline, followed by the arms that are held against it."""
        baselines = (arm for arm in self.arms if not arm.baseline)
        return [[x for x in self.results if base in (x.arm, x.arm.baseline)] for base in baselines]

    def warnings(self) -> list[str]:
        found = [text for x in self.results for text in Account(x.contrast, self.unknown).warnings()]
        if single := ", ".join(x.arm.label for x in self.results if x.against and len(x.against.pairs) == 1):
            found.append(f"One paired seed cannot tell a gain from noise ({single}). Train with more seeds.")
        baselines = [arm for arm in self.arms if not arm.baseline]
        if len(baselines) > 1 and not all(arm.size for arm in baselines):
            labels = "; ".join(arm.label for arm in baselines)
            found.insert(
                0, f"The runs are of several models or data sets, and each has its own baseline: {labels}."
            )
        for arm in (arm for arm in baselines if not any(other.baseline is arm for other in self.arms)):
            found.append(
                f"No other arm has the model and data of {arm.label}, so nothing is compared with it."
            )
        compared = [run for result in self.results for run in result.runs.values()]
        if 0 < len(unscored := [str(run.folder) for run in compared if not run.zero_shot]) < len(compared):
            found.append(
                f"These runs have no zero-shot scores, so their arms show none: {'; '.join(unscored)}."
            )
        if any(STEP_TIME not in run.curves for run in compared):
            found.append("Step time is logged only with --log-timers-to-tensorboard.")
        return list(dict.fromkeys(found))
