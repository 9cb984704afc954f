"""Run an A/B from its plan to its report, and skip the work that is already done."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..analysis.report.findings import Findings
from ..files import sole_writer, staged_files
from .commands import default_launcher, training_command
from .comparison.study import Study
from .folder import LOG, PLAN, Reporting
from .planning import Experiment
from .processes import Observer, is_done, run_commands
from .reading import read_runs
from .rehearsal import Rehearsal
from .report.findings import findings_of
from .scores import Scoring, score_runs


def conduct(
    experiment: Experiment,
    rehearsals: Mapping[str, Rehearsal],
    launcher: Sequence[str],
    jobs: int,
    scoring: Scoring,
    reporting: Reporting,
    observer: Observer,
) -> Findings:
    """Train, score and compare, and write the report into the experiment's folder."""
    output = experiment.output.absolute()
    with sole_writer(output / PLAN):
        planned, notes = experiment.open(rehearsals, reporting)
        waiting = [run for run in planned if not is_done(run.folder)]
        logs = experiment.output / "*" / LOG
        for note in (*notes, f"{len(waiting)} of {len(planned)} runs to train. Their output goes to {logs}"):
            observer.note(note)
        launcher = launcher or default_launcher()
        run_commands({run.folder: training_command(launcher, run.flags) for run in waiting}, jobs, observer)
        # The folder's other runs count too. Otherwise, asking for fewer seeds would hide one that diverged.
        if scoring.is_wanted:
            sound = [x for x in read_runs([output]) if x.entry and is_done(x.folder) and not x.has_diverged]
            score_runs(sound, scoring, observer.note)
        findings = report_on([output], reporting)
        with staged_files(output) as draft:
            findings.write_into(draft)
    return findings


def report_on(folders: Sequence[Path], reporting: Reporting) -> Findings:
    study = Study(read_runs(folders), reporting.overheads, reporting.ignored)
    return findings_of(study, reporting.remarks, reporting.target)
