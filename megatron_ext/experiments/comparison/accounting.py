"""Account for every run of an arm and its baseline: in the verdict's sentence, and at length in warnings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..runs import Run
from .arms import Arm, differing
from .paired import SAME_LENGTH, Contrast

_MOST_SETTINGS_SHOWN = 8
_SWEPT = {"lr", "min_lr"}


def listing(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _first_few(items: Sequence[str], separator: str = "; ") -> str:
    left = len(items) - _MOST_SETTINGS_SHOWN
    return separator.join([*items[:_MOST_SETTINGS_SHOWN], *[f"and {left} more"] * (left > 0)])


class Account:
    """`unknown` are runs that logged too little to tell their arm, and so may belong to any."""

    def __init__(self, contrast: Contrast, unknown: Sequence[Run] = ()) -> None:
        self.contrast = contrast
        self.runs = sorted([*contrast.runs, *unknown], key=lambda run: str(run.folder))
        arm, baseline = contrast.sides
        self.swept = _SWEPT if contrast.is_sweep else set()
        pairs = [(arm.example, baseline.example), *contrast.pairs.values()]
        self.differences = sorted({name for pair in pairs for name in differing(*pair)} - self.swept)
        """The settings in which the arm is not its baseline."""
        homes = {run.entry and run.folder.absolute().parent for run in contrast.runs}
        self.is_declared = (
            len(homes) == 1
            and None not in homes
            and any(side.example.entry and side.example.entry.is_named for side in contrast.sides)
        )
        """Whether one `dirgeo ab` planned both, with flags that are meant to differ."""

    def faults(self) -> dict[Run, str]:
        """Say what is wrong with each run that is not whole, in words that follow its name."""
        contrast, faults = self.contrast, {}
        longest = max(map(contrast.reach, contrast.runs))
        for run in self.runs:
            if run.has_diverged or not run.is_finished:
                faults[run] = run.progress()
            elif run.has_validation_risen:
                faults[run] = "ends well above its own best validation loss, and may have overfitted"
            elif run not in contrast.points:
                faults[run] = f"has no {contrast.loss_name}"
            elif contrast.reach(run) < SAME_LENGTH * longest or contrast.loss(run) is None:
                faults[run] = f"ends at {contrast.reach(run):,.0f} tokens, where others reach {longest:,.0f}"
        return faults

    def gaps(self) -> Iterator[str]:
        """Name the runs that the others lead one to expect, and that have no folder."""
        seeds = sorted({run.seed for run in self.contrast.runs if run.seed is not None})
        for side in dict.fromkeys(self.contrast.sides):
            for rate, runs in side.by_rate.items():
                if lacking := [str(seed) for seed in seeds if seed not in runs]:
                    where = f" at the rate {rate:g}" if side.is_sweep else ""
                    yield f"{side.label} is missing seed {listing(lacking)}{where}"
        arm, baseline = self.contrast.sides
        for side, other in ((arm, baseline), (baseline, arm)) if self.contrast.is_sweep else ():
            if lacking := [f"{rate:g}" for rate in other.by_rate if rate not in side.by_rate]:
                yield f"{side.label} is missing the rate {listing(lacking)}"

    def sentences(self) -> Iterator[str]:
        """What the verdict itself must say. No name is ever cut from it."""
        repeated = Counter(run.folder.name for run in self.runs)

        def name(run: Run) -> str:
            return run.folder.name if repeated[run.folder.name] == 1 else str(run.folder)

        alike = defaultdict(list)
        for run, fault in self.faults().items():
            alike[fault].append(name(run))
        for run in (run for run in self.runs if run.changes):
            alike["changed its settings between launches"].append(name(run))
        parts = [
            f"{'each of ' * (len(names) > 1 and fault != 'diverged')}{listing(names)} {fault}"
            for fault, names in alike.items()
        ]
        if parts := [*parts, *self.gaps()]:
            count = len(self.contrast.pairs)
            yield (
                f"This rests on {count} paired seed{'s' * (count != 1)}, and not every run is whole: "
                f"{'; '.join(parts)}."
            )
        first = self.contrast.arm.example
        if ignored := sorted(first.ignored & {x for run in self.runs for x in differing(first, run, True)}):
            yield f"As asked, it ignores that the runs differ in {listing(ignored)}."
        if self.differences and not self.is_declared:
            yield f"It also differs from the baseline in {_first_few(self.differences, ', ')}."

    def warnings(self) -> Iterator[str]:
        for run, fault in self.faults().items():
            yield f"{run.folder} {'has diverged' if run.has_diverged else fault}. {run.cause}".rstrip()
        yield from (f"{gap}." for gap in self.gaps())
        for run in (run for run in self.runs if run.changes):
            yield f"{run.folder} changed between its launches: {_first_few(run.changes)}."
        yield from self._differing_settings()
        for side in dict.fromkeys(self.contrast.sides):
            yield from self._within(side)
        yield from self._about_the_measure()

    def _differing_settings(self) -> Iterator[str]:
        for run, base in () if self.is_declared else self.contrast.pairs.values():
            if names := [name for name in differing(run, base) if name not in self.swept]:
                shown = _first_few([f"{n} {run.settings[n]} against {base.settings[n]}" for n in names])
                yield f"{run.folder} differs from {base.folder} in more than its edit: {shown}."

    def _within(self, side: Arm) -> Iterator[str]:
        first = side.example
        for run in side.runs:
            if names := [name for name in differing(run, first) if not (side.is_sweep and name in _SWEPT)]:
                yield (
                    f"{run.folder} differs from {first.folder} in more than its seed: "
                    f"{_first_few(names, ', ')}."
                )
            if run.zero_shot and (scored := run.zero_shot.rows[0].edit) != run.edit_at(run.step):
                yield f"The scores in {run.folder} are of a model with the edit {scored}."
        best = self.contrast.choices[side].best()
        if side.is_sweep and best in (min(side.by_rate), max(side.by_rate)):
            edge = "highest" if best == max(side.by_rate) else "lowest"
            yield f"The best rate of {side.label}, {best:g}, is the {edge} that was tried. Try one beyond it."

    def _about_the_measure(self) -> Iterator[str]:
        contrast = self.contrast
        if len(contrast.validation_tags) > 1:
            yield f"The runs have several validation sets. Only {contrast.tag!r} is compared."
        if not contrast.validation_tags and contrast.points:
            yield "Not every arm has a validation loss, so one step's training loss is compared."
        scores = (run.zero_shot for runs in contrast.chosen.values() for run in runs.values())
        if {name for each in scores if each for name in each.names} - {*contrast.zero_shot_names}:
            yield "Zero-shot tasks that the runs did not all score on the same examples are left out."
