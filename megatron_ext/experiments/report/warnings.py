"""List what a reader of a comparison should know about its runs. None of it changes a verdict."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...redaction import redacted
from ...run_record import STEP_TIME
from ...settings.definition import TOKENIZER, TRAINING_DATA, VALIDATION_DATA
from ..comparison.accounting import Account
from ..comparison.differences import VALIDATION_SET, differences
from ..comparison.study import Study
from ..ladder.trend import Size, other_data
from .numbers import first_few, listing
from .wording import fault_phrase, gap_phrase


def warnings_of(study: Study, sizes: Sequence[Size]) -> list[str]:
    found = [*_about_the_baselines(study, sizes)]
    for result in study.results:
        found += [*_about_the_runs(result.account), *_about_the_measure(result.account)]
    found += [*_about_the_launches(study), *_about_what_is_missing(study)]
    return list(dict.fromkeys(found))


def _about_the_baselines(study: Study, sizes: Sequence[Size]) -> Iterator[str]:
    baselines = study.baselines
    if len(baselines) > 1 and not sizes:
        labels = "; ".join(result.arm.label for result in baselines)
        yield (
            "The runs use several models or data sets. Each group is compared with its own baseline: "
            f"{labels}."
        )
    if names := other_data(study):
        yield f"The runs do not form a ladder, because their data differs in {listing(names)}."
    examples = [size.baseline.arm.example for size in sizes]
    if any(x.name == VALIDATION_SET for run in examples for x in differences(run, examples[0])):
        yield (
            "The sizes were validated on different tokens, which adds scatter to the scaling law. "
            "Use the same --dirgeo-validation-tokens for all sizes."
        )
    for result in baselines:
        if not study.compared_with(result):
            yield f"{result.arm.label} is not compared, because no other arm has the same model and data."


def _about_the_runs(account: Account) -> Iterator[str]:
    for run in account.faults:
        fault = "has diverged" if run.has_diverged else fault_phrase(run, account)
        yield f"{run.folder} {fault}. {'' if run.is_running else run.cause}".rstrip()
    yield from (f"{gap_phrase(gap)}." for gap in account.gaps())
    for what, mismatches in (("edit", account.mismatches), ("seed", account.within_arms())):
        for run, other, found in mismatches:
            shown = first_few([_difference(x.name, x.new, "against", x.old) for x in found], "; ")
            yield f"{run.folder} differs from {other.folder} in more than its {what}: {shown}."
    for side, choice in account.contrast.choices.items():
        if (beyond := choice.beyond_the_edge()) and (best := choice.best()):
            edge = "highest" if beyond > best else "lowest"
            yield (
                f"The best rate of {side.label}, {best:g}, is the {edge} that was tried. Add a rate beyond "
                "it to the sweep."
            )


def _difference(name: str, first: Any, link: str, second: Any) -> str:
    is_digest = name == VALIDATION_SET or (
        name in (TOKENIZER, TRAINING_DATA, VALIDATION_DATA) and not _is_path(first)
    )
    return f"the content of {name}" if is_digest else f"{name} {redacted(first)} {link} {redacted(second)}"


def _is_path(value: Any) -> bool:
    """Return whether a value is a path. A run that recorded no digests is compared by its paths."""
    return isinstance(value, str) or (type(value) is list and all(isinstance(x, str) for x in value))


def _about_the_measure(account: Account) -> Iterator[str]:
    contrast = account.contrast
    if len(contrast.validation_tags) > 1:
        yield f"The runs have several validation sets. Only {contrast.tag!r} is compared."
    if not contrast.validation_tags and contrast.points:
        yield "Some arms have no validation loss, so this report compares the training loss of a single step."
    scores = (run.zero_shot for runs in contrast.compared.values() for run in runs.values())
    if {name for each in scores if each for name in each.names} - {*contrast.zero_shot_names}:
        yield "A zero-shot task is left out unless all runs were scored on the same examples of it."


def _about_the_launches(study: Study) -> Iterator[str]:
    warned = defaultdict(list)
    for run in study.runs:
        for text in run.warnings:
            warned[text].append(run.folder.name)
        if run.changes:
            shown = [f"{_difference(x.name, x.old, 'to', x.new)} after step {x.step}" for x in run.changes]
            yield f"{run.folder} changed between its launches: {first_few(shown, '; ')}."
        if run.holds_another_run:
            yield f"{run.folder} also holds the logs of a run with another edit or seed. They are left out."
        if run.has_stale_scores:
            yield f"Scores in {run.folder} are left out: their model or task has changed. Score it again."
    for text, names in warned.items():
        who = "every run" if len(names) == len(study.runs) > 1 else first_few(names)
        yield f"The launch of {who} warned: {text}"


def _about_what_is_missing(study: Study) -> Iterator[str]:
    if single := ", ".join(x.arm.label for x in study.judged if len(x.contrast.pairs) == 1):
        yield f"One paired seed cannot tell a gain from noise ({single}). Train with more seeds."
    compared = [run for result in study.results for run in result.runs.values()]
    if 0 < len(unscored := [str(run.folder) for run in compared if not run.zero_shot]) < len(compared):
        yield f"Some arms show no zero-shot score, because these runs were not scored: {'; '.join(unscored)}."
    if any(STEP_TIME not in run.curves for run in compared):
        yield "Step time is logged only with --log-timers-to-tensorboard."
