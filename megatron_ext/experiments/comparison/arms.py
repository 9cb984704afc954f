"""Sort runs into arms, and give each its baseline. Runs of different models or data never share an arm."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...digests import digest_of
from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ...redaction import redacted
from ..runs import Run
from .differences import defines_model_or_data, differences


@dataclass(eq=False)
class Arm:
    """The runs that differ only in their seed and their learning rate."""

    name: str
    runs: list[Run] = field(default_factory=list)
    label: str = ""
    """The name. If several arms have that name, it also says how this arm differs."""
    baseline: "Arm | None" = None
    """None for a baseline."""

    @cached_property
    def example(self) -> Run:
        """A run that has the arm's settings, if any has."""
        return min(self.runs, key=lambda run: (not run.has_trained, not run.settings, run.seed, run.rate))

    @property
    def size(self) -> str | None:
        """The name of its --size."""
        return _size(self.example)

    @property
    def edit(self) -> Edit:
        return Edit(NONE) if self.example.edit.is_none else self.example.edit

    @property
    def aliases(self) -> list[str]:
        """What a user may call it, the most exact first."""
        return list(dict.fromkeys([self.label, self.name, *([x.arm] if (x := self.example.entry) else [])]))

    @cached_property
    def is_sweep(self) -> bool:
        return max(Counter(run.seed for run in self.runs).values()) > 1

    @cached_property
    def by_rate(self) -> dict[float, dict[int, Run]]:
        """Rate -> seed -> run, both ascending. Without a sweep there is one rate."""
        table: dict[float, dict[int, Run]] = {}
        for run in sorted(self.runs, key=lambda run: (run.rate * self.is_sweep, run.seed)):
            assert run.seed is not None
            row = table.setdefault(run.rate if self.is_sweep else self.example.rate, {})
            if (twin := row.setdefault(run.seed, run)) is not run:
                raise DirgeoError(
                    f"{twin.folder} and {run.folder} have the same edit, seed and learning rate. Leave one "
                    "out."
                )
        return table


def model_or_data_differences(first: Run, second: Run) -> list[str]:
    return [x.name for x in differences(first, second) if defines_model_or_data(x)]


def arms_of(runs: Sequence[Run]) -> list[Arm]:
    """Return the arms, each baseline before the arms that are compared with it."""
    names = _names(runs)
    arms: list[Arm] = []
    for run in sorted(runs, key=lambda run: not run.settings):
        alike = (x for x in arms if x.name == names[run] and _can_pool(x.runs[0], run))
        if (arm := next(alike, None)) is None:
            arms.append(arm := Arm(names[run]))
        arm.runs.append(run)
    order = {run: index for index, run in enumerate(runs)}
    arms.sort(key=lambda arm: min(order[run] for run in arm.runs))
    planned = {
        names[run] for run in runs if run.is_planned_baseline and run.entry and not run.entry.ramp_steps
    }
    default = min(
        planned, key=lambda x: (x != NONE, x), default=NONE if NONE in names.values() else arms[0].name
    )
    baselines = [arm for arm in arms if arm.name in {default, *planned}]
    for arm in (arm for arm in arms if arm not in baselines):
        # The runs of several A/Bs keep the baselines that they were planned with.
        own = [base for base in baselines if _homes(base) & _homes(arm)]
        choices = own or [base for base in baselines if base.name == default]
        arm.baseline = min(choices, key=lambda base: (*_distance(arm.example, base.example), base.name))
    _give_labels(arms)
    return [arm for base in baselines for arm in (base, *(x for x in arms if x.baseline is base))]


def _homes(arm: Arm) -> set[Path]:
    return {run.folder.absolute().parent for run in arm.runs if run.entry}


def _can_pool(first: Run, second: Run) -> bool:
    """Return whether two runs belong in one arm. Two A/Bs may use the same name for different things."""
    if _size(first) != _size(second) or model_or_data_differences(first, second):
        return False
    if len({tuple(run.entry.arm_flags) for run in (first, second) if run.entry and run.entry.is_named}) > 1:
        return False
    return not (first.settings and second.settings) or _treatment(first) == _treatment(second)


def _treatment(run: Run) -> object:
    """Return all that a run's edit does over time: which edit, from which step, and by which ramp."""
    edit = NONE if run.edit.is_none else run.edit
    return edit, run.ramp, run.earlier, 0 if edit == NONE and not run.ramp else run.start


def _give_labels(arms: Sequence[Arm]) -> None:
    labels = {arm: _label(arm, [other for other in arms if other.name == arm.name]) for arm in arms}
    counts = Counter(labels.values())
    for arm, label in labels.items():
        arm.label = label if counts[label] == 1 else f"{label} of {arm.example.folder.parent}"


def _size(run: Run) -> str | None:
    return run.entry.size if run.entry else None


def _distance(run: Run, base: Run) -> tuple[bool, int, list[str]]:
    names = model_or_data_differences(run, base)
    # A tie must not depend on the runs' order.
    return _size(run) != _size(base), len(names), [str(base.settings.get(name)) for name in names]


def _names(runs: Sequence[Run]) -> dict[Run, str]:
    """Return each run's arm name. A planned run that has logged nothing gets it from its arm's other runs."""

    def planned_arm(run: Run) -> object:
        return run.entry and (run.folder.parent, run.entry.arm, run.entry.ramp_steps)

    known = {planned_arm(run): _name(run) for run in runs if run.entry and run.settings}
    return {run: _name(run) if run.settings else known.get(planned_arm(run), _name(run)) for run in runs}


def _name(run: Run) -> str:
    steps = run.ramp.steps if run.ramp else 0
    if run.entry and (run.entry.is_named or not run.settings):
        name, steps = run.entry.arm, run.entry.ramp_steps
    elif run.ramp and run.ramps_out:
        name, steps = f"{_short(run.ramp.start)}, ramped out", 0
    else:
        name = _short(run.edit)
    if steps:
        name += f", ramped over {steps}"
    if edited := [phase.edit for phase in run.earlier if not phase.edit.is_none and phase.edit != run.edit]:
        name += "" if run.ramps_out else f" after {_short(edited[-1])}"
    never_in = run.ramp and run.last_step and not run.ramp.is_over_at(run.last_step)
    return f"an incomplete ramp to {name}" if never_in else name


def _short(edit: Edit) -> str:
    return " + ".join(edit.sites) if edit.is_none or edit == Edit(edit.sites) else str(edit)


def _label(arm: Arm, namesakes: Sequence[Arm]) -> str:
    if arm.size and sum(other.size == arm.size for other in namesakes) == 1:
        return f"{arm.name} ({arm.size})"
    run, others = arm.example, [other.example for other in namesakes]
    names = {name for other in others for name in model_or_data_differences(run, other)}
    # A setting that repeats another's values adds nothing.
    distinct = {
        tuple(_value(other, name, others) for other in others): name
        for name in sorted(names, key=lambda name: (len(name), name), reverse=True)
    }
    shown = [f"{name} {_value(run, name, others)}" for name in sorted(distinct.values())]
    twins = (other for other in others if not model_or_data_differences(run, other))
    if any(_timing(other) != _timing(run) for other in twins):
        shown.append(_timing(run))
    return f"{arm.name} ({', '.join(shown)})" if shown else arm.name


def _value(run: Run, name: str, others: Sequence[Run]) -> str:
    """Return a setting's value. Where one path has had several contents, return a digest of the content."""
    if any(other.settings.get(name) != run.settings.get(name) for other in others):
        return str(redacted(run.settings.get(name)))
    return f"#{digest_of(run.definition.contents())[:6]}"


def _timing(run: Run) -> str:
    if run.ramp:
        return f"steps {run.ramp.after + 1} to {run.ramp.after + run.ramp.steps + 1}"
    return f"from step {run.start + 1}"
