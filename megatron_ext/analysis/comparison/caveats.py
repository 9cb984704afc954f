"""List the reasons not to trust a comparison."""

from collections.abc import Iterator

from .paired import Comparison
from .rates import RateSweep
from .runs import STEP_TIME

_MOST_SETTINGS_SHOWN = 8


def caveats(comparison: Comparison, sweep: RateSweep | None = None) -> list[str]:
    swept = {"lr", "min_lr"} if sweep else set()
    runs = sweep.all_runs if sweep else comparison.runs
    return [
        *_differing_settings(comparison, swept),
        *(
            f"{run.folder} changed between its launches: {_first_few(run.changes)}."
            for run in runs
            if run.changes
        ),
        *(f"{run.folder} has diverged." for run in runs if run.has_diverged),
        *(sweep.warnings() if sweep else ()),
        *_pairing(comparison),
        *_gaps(comparison),
    ]


def _first_few(items: list[str]) -> str:
    more = f"; and {len(items) - _MOST_SETTINGS_SHOWN} more" if len(items) > _MOST_SETTINGS_SHOWN else ""
    return "; ".join(items[:_MOST_SETTINGS_SHOWN]) + more


def _differing_settings(comparison: Comparison, swept: set[str]) -> Iterator[str]:
    """Each run is held against the baseline run of its seed, so that seeds may use their own data."""
    baselines = comparison.baseline.runs
    for run in comparison.runs:
        base = baselines.get(run.seed) or next(iter(baselines.values()))
        # A name that one of them lacks was added by its script, and is no setting of the other.
        names = sorted((run.settings.keys() & base.settings.keys()) - swept)
        if shown := [
            f"{n} {run.settings[n]} against {base.settings[n]}"
            for n in names
            if run.settings[n] != base.settings[n]
        ]:
            yield f"{run.folder} differs from {base.folder} in more than its edit: {_first_few(shown)}."
    first, *others = baselines.values()
    for other in others:
        differing = {
            name for name, value in other.settings.items() if first.settings.get(name, value) != value
        }
        if names := sorted(differing - swept):
            yield f"{other.folder} differs from {first.folder} in more than its seed: {', '.join(names)}."


def _pairing(comparison: Comparison) -> Iterator[str]:
    baseline, *arms = comparison.arms
    if not arms:
        yield f"Every run has the edit {baseline.label}, so there is nothing to compare it with."
    for arm in arms:
        if unpaired := sorted(arm.runs.keys() ^ baseline.runs.keys()):
            seeds = ", ".join(map(str, unpaired))
            yield f"{arm.label} and {baseline.label} do not both have seed {seeds}, which is left out."
    if single := [arm.label for arm in arms if len(arm.runs.keys() & baseline.runs.keys()) == 1]:
        yield f"One paired seed cannot tell a gain from noise ({', '.join(single)}). Train with more seeds."


def _gaps(comparison: Comparison) -> Iterator[str]:
    runs, tag = comparison.runs, comparison.loss_tag
    if (furthest := max(max(run.curves[tag]) for run in runs)) > comparison.step:
        yield f"Some runs have reached step {furthest}. All are compared at step {comparison.step}."
    if len(comparison.validation_tags) > 1:
        yield f"The runs have several validation sets. Only {tag!r} is compared."
    if not comparison.validation_tags:
        yield "Not every run has a validation loss, so one step's training loss is compared."
    for run in runs:
        if run.zero_shot and run.zero_shot.rows[0].edit != run.edit:
            yield f"The scores in {run.folder} are of a model with the edit {run.zero_shot.rows[0].edit}."
    if 0 < len(unscored := [str(run.folder) for run in runs if not run.zero_shot]) < len(runs):
        yield f"These runs have no zero-shot scores, so their arms show none: {_first_few(unscored)}."
    if any(STEP_TIME not in run.curves for run in runs):
        yield "Step time is logged only with --log-timers-to-tensorboard."
    if {name for run in runs if run.zero_shot for name in run.zero_shot.names} - set(
        comparison.zero_shot_names()
    ):
        yield "Zero-shot tasks that the runs did not all score on the same examples are left out."
