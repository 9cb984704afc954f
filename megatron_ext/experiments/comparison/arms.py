"""Sort runs into arms, and give each its baseline. Runs of different models or data never share an arm."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ...settings.setting import Effect
from ...settings.table import SETTINGS
from ..runs import Run

_TRAINING_TEXT = {"data_path", "data_args_path", "split", "train_data_path"}
# A loss means something else if one of these differs.
_MEASURED_TEXT = {
    *("valid_data_path", "per_split_data_args_path", "mock_data", "seq_length", "eod_mask_loss", "sft"),
    *("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size", "fim_data"),
}
# These follow from the layout or the backend, and leave the model what it is.
_NOT_THE_MODEL = {"padded_vocab_size", "make_vocab_size_divisible_by", "pad_vocab_size", "should_pad_vocab"}


@dataclass(eq=False)
class Arm:
    """The runs that differ only in their seed and their learning rate."""

    name: str
    runs: list[Run] = field(default_factory=list)
    label: str = ""
    """The name, and where arms share that, what sets this one apart."""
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
                    f"{twin.folder} and {run.folder} have the same edit and seed, and the same rate. "
                    "Leave one out."
                )
        return table


def differing(first: Run, second: Run, with_ignored: bool = False) -> list[str]:
    """Name the settings that differ. One that a run lacks was added by the other's script, and is none."""
    names = {name for name, value in first.settings.items() if second.settings.get(name, value) != value}
    return sorted(names if with_ignored else names - first.ignored)


def of_data(names: Iterable[str]) -> list[str]:
    return [name for name in names if name in _TRAINING_TEXT | _MEASURED_TEXT]


def of_model_or_data(names: Iterable[str]) -> list[str]:
    return [name for name in names if _defines_model_or_data(name)]


@cache
def _defines_model_or_data(name: str) -> bool:
    if name in _TRAINING_TEXT | _MEASURED_TEXT:
        return True
    setting = SETTINGS.get(name)
    is_model = setting and setting.effect in (Effect.SHAPE, Effect.FUNCTION) and not setting.unless
    return bool(is_model) and name not in _NOT_THE_MODEL


def of_measured_text(names: Iterable[str], run: Run) -> list[str]:
    """Keep the settings that change the text on which `run`'s loss is measured."""
    has_own_set = run.validation_tags and run.settings.get("valid_data_path", "None") != "None"
    return [name for name in names if name in _MEASURED_TEXT or (name in _TRAINING_TEXT and not has_own_set)]


def arms_of(runs: Sequence[Run]) -> list[Arm]:
    """Return the arms, each baseline before those that are held against it."""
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
    """Two A/Bs may use one name for two things."""
    if _size(first) != _size(second) or of_model_or_data(differing(first, second)):
        return False
    if first.entry and second.entry and first.entry.is_named and second.entry.is_named:
        return first.entry.arm_flags == second.entry.arm_flags
    edits = {NONE if run.edit.is_none else run.edit for run in (first, second) if run.settings}
    return len(edits) < 2


def _give_labels(arms: Sequence[Arm]) -> None:
    labels = {arm: _label(arm, [other for other in arms if other.name == arm.name]) for arm in arms}
    counts = Counter(labels.values())
    for arm, label in labels.items():
        arm.label = label if counts[label] == 1 else f"{label} of {arm.example.folder.parent}"


def _size(run: Run) -> str | None:
    return run.entry.size if run.entry else None


def _distance(run: Run, base: Run) -> tuple[bool, int, list[str]]:
    names = of_model_or_data(differing(run, base))
    # A tie must not depend on the runs' order.
    return _size(run) != _size(base), len(names), [base.settings[name] for name in names]


def _names(runs: Sequence[Run]) -> dict[Run, str]:
    """A planned run that has logged nothing takes the name of its arm's other runs."""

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
    name += f", ramped over {steps}" * bool(steps)
    never_in = run.ramp and run.last_step and not run.ramp.is_over_at(run.last_step)
    return f"an incomplete ramp to {name}" if never_in else name


def _short(edit: Edit) -> str:
    return " + ".join(edit.sites) if edit.is_none or edit == Edit(edit.sites) else str(edit)


def _label(arm: Arm, namesakes: Sequence[Arm]) -> str:
    if arm.size and sum(other.size == arm.size for other in namesakes) == 1:
        return f"{arm.name} ({arm.size})"
    names = {x for other in namesakes for x in of_model_or_data(differing(arm.example, other.example))}
    # A setting that repeats another's values, as encoder_num_layers does, adds nothing.
    distinct = {
        tuple(other.example.settings.get(name) for other in namesakes): name
        for name in sorted(names, key=lambda name: (len(name), name), reverse=True)
    }
    shown = [f"{name} {arm.example.settings.get(name)}" for name in sorted(distinct.values())]
    return f"{arm.name} ({', '.join(shown)})" if shown else arm.name
