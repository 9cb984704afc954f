"""Carry an A/B from its plan to its report, doing only what is still to be done."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..analysis.evaluation import Settings
from ..analysis.report.findings import Findings
from ..data.documents import Documents
from ..errors import DirgeoError
from ..files import sole_writer
from .commands import default_launcher, training_command
from .comparison.cost import Overheads
from .comparison.findings import findings_of
from .comparison.study import Study, check_ignored
from .flags import Flags
from .folder import LOG, PLAN
from .ladder.trend import Target
from .planning import Experiment, PlannedRun
from .processes import Observer, is_done, run_commands
from .reading import read_run, read_runs


@dataclass(frozen=True)
class Reporting:
    """What to score, and what the report should know."""

    tasks: Sequence[str] = ()
    scoring: Settings = field(default_factory=Settings)
    overheads: Overheads = field(default_factory=Overheads)
    ignored: Collection[str] = ()
    remarks: Sequence[str] = ()
    probe: Path | None = None
    target: Target | None = None


def conduct(
    experiment: Experiment, launcher: Sequence[str], jobs: int, reporting: Reporting, observer: Observer
) -> Findings:
    """Train, score and compare, and write the report into the experiment's folder."""
    check_ignored(reporting.ignored)
    _check_scoring(experiment.plan()[1], reporting)  # before a folder is made, or a run is trained
    with sole_writer(experiment.output / PLAN):
        planned, notes = experiment.open()
        waiting = [run for run in planned if not is_done(run.folder)]
        logs = experiment.output / "*" / LOG
        for note in (*notes, f"{len(waiting)} of {len(planned)} runs to train. Their output goes to {logs}"):
            observer.note(note)
        launcher = launcher or default_launcher()
        run_commands({run.folder: training_command(launcher, run.flags) for run in waiting}, jobs, observer)
        if reporting.tasks or reporting.probe:
            from .scores import score_runs  # which loads transformers

            sound = [run for x in planned if not (run := read_run(x.folder)).has_diverged]
            score_runs(sound, reporting.tasks, reporting.probe, reporting.scoring, observer.note)
        # Also the runs that only an earlier command asked for, or fewer seeds would hide one that diverged.
        study = Study(read_runs([experiment.output.absolute()]), reporting.overheads, reporting.ignored)
        findings = findings_of(study, reporting.remarks, reporting.target)
        findings.write_into(experiment.output)
    return findings


def _check_scoring(runs: Sequence[PlannedRun], reporting: Reporting) -> None:
    if reporting.probe:
        next(iter(Documents([reporting.probe])), None)
    is_null = any((Flags(run.flags).value("--tokenizer-type") or "").startswith("Null") for run in runs)
    if is_null and (reporting.tasks or reporting.probe):
        raise DirgeoError(
            "--tasks and --probe need text, which a null tokenizer cannot read. Train with a real one."
        )
    if reporting.tasks:
        from ..analysis.evaluation.suite import check_tasks  # which loads the harness

        check_tasks(reporting.tasks, reporting.scoring)
