"""Train, score and compare an A/B with its progress on show, for `ab` and `demo`."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import DirgeoError
from . import console
from .model_flags import device_and_dtype
from .progress import ProgressDisplay

if TYPE_CHECKING:
    from ...ab.experiment import Experiment
    from ...analysis.report.findings import Findings


def conduct(experiment: "Experiment", launcher: Sequence[str], jobs: int, tasks: Sequence[str]) -> "Findings":
    """Do whatever is still to be done, and write the report into the experiment's folder."""
    from ...ab.commands import default_launcher, training_command
    from ...ab.processes import LOG, is_finished, saved_step
    from ...analysis.comparison.findings import compare_runs
    from ...analysis.comparison.runs import has_trained, read_runs

    runs = experiment.open()
    waiting = [run for run in runs if not is_finished(run.folder)]
    console.note(
        f"{len(waiting)} of {len(runs)} runs to train. Their output goes to {experiment.output / '*' / LOG}"
    )
    try:
        train(
            {run.folder: training_command(launcher or default_launcher(), run.flags) for run in waiting}, jobs
        )
    except DirgeoError:
        # A mistake in the flags has left nothing that corrected ones could be mixed with.
        if not any(saved_step(x) or has_trained(x) for x in experiment.output.iterdir() if x.is_dir()):
            experiment.forget()
        raise
    folders = [run.folder for run in runs]
    if tasks:
        from ...ab.scores import score_runs
        from ...analysis.evaluation import Settings

        device, dtype = device_and_dtype(argparse.Namespace(device=None, dtype=None))
        score_runs(folders, tasks, Settings(device=device, dtype=dtype), console.note)
    for folder in (folder for folder in folders if not has_trained(folder)):
        console.note(f"Warning: {folder} met a NaN before it had logged a step, and is left out.")
    findings = compare_runs(read_runs([folder for folder in folders if has_trained(folder)] or folders))
    findings.write_into(experiment.output)
    return findings


def train(commands: Mapping[Path, list[str]], together: int) -> None:
    from ...ab.processes import run_commands

    with ProgressDisplay() as progress:

        def show(folder: Path, step: int, last: int, loss: float) -> None:
            progress.show(
                folder, f"{folder.name}: step {step}, loss {loss:.2f}", step / last, 4 * step // last
            )

        run_commands(commands, together, show)
