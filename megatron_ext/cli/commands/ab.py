"""Train each edit with paired seeds, and say whether it helps.

Megatron's flags come last, after --. Run it again to resume: finished runs are skipped, and more seeds, sites
or rates are added.
"""

import argparse
import shlex
from pathlib import Path

from ...errors import DirgeoError, explaining
from ...files import FolderKind, check_output_folder
from ..shared import console, experiments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "the arms, the baseline first; join an arm's sites with + (default: none value-full)"
    add("--sites", nargs="+", default=["none", "value-full"], metavar="SITE", help=about)
    add(
        "--seeds",
        type=int,
        default=3,
        metavar="N",
        help="from Megatron's --seed upward (default %(default)s)",
    )
    add("--output", type=Path, required=True, metavar="DIR", help="for the runs and the report")
    add("--lr", nargs="+", type=float, default=[], metavar="RATE", help="train every arm at each peak rate")
    add(
        "--tasks",
        nargs="+",
        default=[],
        metavar="TASK",
        help="also export and score each run, as `eval` does",
    )
    add(
        "--branch-from", type=Path, metavar="CHECKPOINT", help="start every arm from this run, or this iter_*"
    )
    about = "ramp the edits in; each length is an arm, and 0 changes the edit at once"
    add("--ramp-steps", nargs="+", type=int, default=[0], metavar="N", help=about)
    about = "such as 'deepspeed --num_gpus 4' (default: torchrun on all GPUs, or one process)"
    add("--launcher", default="", metavar="COMMAND", help=about)
    add(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="runs at a time; they then disturb each other's times",
    )
    about = (
        "print an sbatch line for each unfinished run, with these options: --slurm='-N 4 --gpus-per-node 8'"
    )
    add("--slurm", nargs="?", const="", metavar="OPTIONS", help=about)
    add("flags", nargs="*", metavar="-- FLAG", help="Megatron's flags, the same for every run")


def run(args: argparse.Namespace) -> None:
    from ...ab.commands import slurm_job
    from ...ab.experiment import RECORD, Experiment
    from ...ab.processes import is_finished
    from ...analysis.comparison.findings import PAGE

    if args.jobs < 1:
        raise DirgeoError(f"--jobs must be 1 or more, not {args.jobs}.")
    with explaining("--launcher and --slurm are split as a shell would", kinds=(ValueError,)):
        launcher, slurm = shlex.split(args.launcher), shlex.split(args.slurm or "")
    experiment = Experiment(
        args.output, args.sites, args.flags, args.seeds, args.lr, args.branch_from, args.ramp_steps
    )
    check_output_folder(
        args.output,
        True,
        FolderKind("an earlier `dirgeo ab`", lambda entries: any(RECORD in x.name for x in entries)),
    )
    if args.slurm is not None and (
        waiting := [run for run in experiment.open() if not is_finished(run.folder)]
    ):
        for each in waiting:
            each.folder.mkdir(exist_ok=True)  # for Slurm's log
        jobs = [slurm_job(each, slurm, launcher) for each in waiting]
        if args.json:
            console.print_json({"jobs": jobs})
        else:
            print(*jobs, sep="\n")
        console.note("Submit these. When they have ended, run this command again for the report.")
        return
    findings = experiments.conduct(experiment, launcher, args.jobs, args.tasks)
    console.print_findings(findings, args.json)
    console.note(f"Wrote {args.output / PAGE}")
