"""List the reasons not to trust a comparison."""

import math
from collections.abc import Iterator

from .paired import STEP_TIME, Comparison

_MOST_SETTINGS_SHOWN = 8


def caveats(comparison: Comparison) -> list[str]:
    return [*_differing_settings(comparison), *_pairing(comparison), *_gaps(comparison)]


def _differing_settings(comparison: Comparison) -> Iterator[str]:
    """Each run is held against the baseline run of its seed, so that seeds may use their own data."""
    baselines = comparison.baseline.runs
    for run in comparison.runs:
        base = baselines.get(run.seed) or next(iter(baselines.values()))
        # A name that one of them lacks was added by its script, and is no setting of the other.
        names = sorted(
            n for n in run.settings.keys() & base.settings.keys() if run.settings[n] != base.settings[n]
        )
        if names:
            shown = [
                f"{n} {run.settings[n]} against {base.settings[n]}" for n in names[:_MOST_SETTINGS_SHOWN]
            ]
            more = f"; and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
            yield f"{run.folder} differs from {base.folder} in more than its edit: {'; '.join(shown)}{more}."
    first, *others = baselines.values()
    for other in others:
        if names := sorted(n for n, value in other.settings.items() if first.settings.get(n, value) != value):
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
        if not math.isfinite(run.curves[tag][comparison.step]):
            yield f"{run.folder} has diverged."
        if run.zero_shot and run.zero_shot.rows[0].edit != run.edit:
            yield f"The scores in {run.folder} are of a model with the edit {run.zero_shot.rows[0].edit}."
    if any(STEP_TIME not in run.curves for run in runs):
        yield "Step time is logged only with --log-timers-to-tensorboard."
    if {name for run in runs if run.zero_shot for name in run.zero_shot.names} - set(
        comparison.zero_shot_names()
    ):
        yield "Zero-shot tasks that the runs did not all score on the same examples are left out."
