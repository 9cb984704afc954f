"""Check whatever can be known about an A/B before it trains: its flags, its tasks, its probe, its target."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import DirgeoError
from ..settings.definition import CONTENTS_KEY, Part, RunDefinition
from . import rehearsal
from .comparison.study import check_ignored
from .folder import Plan, Reporting
from .ladder.reach import FEWEST_SIZES, FURTHEST_REACH, Shortfall, shortfall
from .planning import Experiment, PlannedRun
from .processes import is_done
from .reading import launches_of
from .rehearsal import Rehearsal
from .report.numbers import listing
from .report.wording import shortfall_phrase
from .scores import Scoring, check_scoring

SKIP = "--skip-flag-check"


@dataclass(frozen=True)
class Allocation:
    """What is known of where the runs will train."""

    ranks: int | None = None
    is_elsewhere: bool = False
    """Whether the runs may train on other machines than this one."""
    checks_flags: bool = True


@dataclass(frozen=True)
class CheckedPlan:
    rehearsals: dict[str, Rehearsal]
    """By the runs' names."""
    problems: list[str]
    notes: list[str]

    def refuse(self) -> None:
        if self.problems:
            raise DirgeoError("\n".join(self.problems))


def preflight(
    experiment: Experiment,
    reporting: Reporting,
    scoring: Scoring,
    job: Allocation,
    report: Callable[[str], None],
    is_dry_run: bool = False,
) -> CheckedPlan:
    """Find everything that would fail later. This writes nothing."""
    check_ignored(reporting.ignored)
    reporting.overheads.check_names([x.name for x in experiment.arms if x.name != experiment.baseline])
    plan, runs, _ = experiment.plan()
    is_trained = all(is_done(run.folder) for run in runs)
    rehearsals = {run.folder.name: Rehearsal.of_flags(run.flags, plan.step or 0) for run in runs}
    problems: list[str] = []
    if job.checks_flags and (is_dry_run or not is_trained):
        report("Checking the flags of each kind of run")
        checked = _rehearse(experiment, plan, runs, job.ranks)
        problems += _refusals(checked, plan, job, scoring)
        problems += _changed_contents(checked, runs, reporting)
        rehearsals |= {name: found for name, found in checked.items() if not found.refusal}
    if not is_trained:  # otherwise scoring starts at once, and says the same
        problems += check_scoring(rehearsals.values(), scoring)
    notes = [*_about_the_contexts(plan, rehearsals)]
    out_of_reach = _out_of_reach(experiment.plan(rehearsals)[0], reporting)
    # Sizes may be added one at a time, so a ladder that lacks some is not refused.
    is_final = len({entry.size for entry in plan.runs.values()}) >= FEWEST_SIZES or _is_never_reached(
        reporting
    )
    if out_of_reach and reporting.target and is_final and not (is_dry_run or is_trained):
        problems.append(
            f"{out_of_reach} Add --dry-run to list the runs that would reach it, or change --target."
        )
    elif out_of_reach:
        notes.append(f"{out_of_reach} You can add sizes and seeds later.")
    return CheckedPlan(rehearsals, problems, notes)


def _rehearse(
    experiment: Experiment, plan: Plan, runs: Sequence[PlannedRun], ranks: int | None
) -> dict[str, Rehearsal]:
    """Rehearse one seed of each kind of run, as a new run in a scratch folder."""
    kinds = {run.folder.name: plan.runs[run.folder.name].kind for run in runs}
    first = {kind: name for name, kind in reversed(kinds.items())}
    # Another key keeps the rehearsal away from what a running job writes outside the A/B's folder.
    plan = replace(plan, runs={name: replace(entry, key="rehearsal") for name, entry in plan.runs.items()})
    with tempfile.TemporaryDirectory() as scratch:
        aside = replace(experiment, output=Path(scratch))
        found = rehearsal.rehearse({name: aside.run_of(name, plan).flags for name in first.values()}, ranks)
    return {name: found[first[kind]] for name, kind in kinds.items()}


def _refusals(
    checked: Mapping[str, Rehearsal], plan: Plan, job: Allocation, scoring: Scoring
) -> Iterator[str]:
    first_seed = min(plan.runs[name].seed for name in checked)
    shown = {name: found for name, found in checked.items() if plan.runs[name].seed == first_seed}
    names = defaultdict(list)
    for name, found in shown.items():
        if found.refusal:
            names[found.refusal].append(name)
        elif found.no_export and scoring.is_wanted:
            yield f"--tasks and --probe need an export, and {name} cannot be exported: {found.no_export}"
    for refusal, each in names.items():
        who = "every run" if len(each) == len(shown) else listing(each)
        yield f"The flags of {who} are refused: {refusal}"
    if names and job.is_elsewhere:
        yield (
            "The check ran on this machine. If it failed only because the jobs' GPUs or data are not here, "
            f"pass {SKIP}."
        )


def _changed_contents(
    checked: Mapping[str, Rehearsal], runs: Sequence[PlannedRun], reporting: Reporting
) -> Iterator[str]:
    """Report changed data or tokenizer files, since new runs could then not be compared with old runs."""
    for folder, _ in runs:
        trained = [launch for launch in launches_of(folder) if launch.has_trained]
        if not trained:
            continue
        stored = trained[-1].settings.get(CONTENTS_KEY), checked[folder.name].contents
        old, new = (RunDefinition.of({CONTENTS_KEY: contents}) for contents in stored)
        if parts := [x.part for x in old.differences(new) if x.name not in reporting.ignored]:
            yield (
                f"The {'tokenizer' if Part.TOKENIZER in parts else 'data'} has changed since {folder} was "
                "trained. Restore its files, or choose another --output."
            )
            return


def _about_the_contexts(plan: Plan, rehearsals: Mapping[str, Rehearsal]) -> Iterator[str]:
    contexts = {plan.runs[name].size: found.context for name, found in rehearsals.items()}
    if len(set(contexts.values())) > 1:
        yield (
            "The sizes differ in --seq-length. All are validated on the same text, but each at its own "
            "context length. So the scaling law also includes the gain from a longer context."
        )


def computes_of(plan: Plan) -> dict[str | None, float]:
    """Return the FLOPs of one baseline run at each size that the folder plans, where they are known."""
    entries = (entry for entry in plan.runs.values() if entry.arm == plan.baseline)
    return {x.size: x.tokens * x.flops_per_token for x in entries if x.tokens and x.flops_per_token}


def _is_never_reached(reporting: Reporting) -> bool:
    """Return whether the target is too large a multiple of the largest size. Adding sizes cannot fix that."""
    return bool(
        reporting.target and reporting.target.is_multiple and reporting.target.amount > FURTHEST_REACH
    )


def _out_of_reach(plan: Plan, reporting: Reporting) -> str:
    """Say why the planned ladder will give no forecast, or return an empty string."""
    sizes, computes = {entry.size for entry in plan.runs.values()}, list(computes_of(plan).values())
    if sizes == {None} and not reporting.target:
        return ""
    if len(computes) == len(sizes):
        target = reporting.target_or_default.compute(max(computes))
        if found := shortfall(computes, target):
            phrase = shortfall_phrase(found, min(computes), max(computes))
            return f"This ladder cannot forecast {target:.1e} FLOPs: {phrase}."
    elif _is_never_reached(reporting):
        return (
            f"A forecast can reach at most {FURTHEST_REACH} times the compute of the ladder's largest size."
        )
    elif len(sizes) < FEWEST_SIZES:
        return f"This ladder cannot give a forecast: {shortfall_phrase(Shortfall.FEW_SIZES, 0, 0)}."
    if len({entry.seed for entry in plan.runs.values()}) < 2:
        return "This ladder cannot give a forecast: it needs two seeds."
    return ""
