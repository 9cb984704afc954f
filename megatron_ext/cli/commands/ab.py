"""Train each arm with paired seeds, and say whether it helps.

Megatron's flags come last, after --. Run it again to resume: finished runs are skipped, and more seeds, arms
or rates are added.
"""

import argparse
import shlex
from pathlib import Path

from ...errors import DirgeoError, explaining
from ...files import FolderKind, check_output_folder
from ..shared import console
from ..shared.model_flags import device_and_dtype
from ..shared.progress import ProgressDisplay
from ..shared.verdict_flags import add_verdict_flags

DEFAULT_SITES = ["none", "value-full"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = (
        "an arm and its own flags, such as qk-norm='--qk-layernorm'; repeat it, the baseline first. An arm "
        "without --dirgeo-site has no edit"
    )
    add("--arm", action="append", default=[], metavar="NAME='FLAGS'", help=about)
    about = (
        "arms that differ only in their site, before any --arm; join sites with + (default: none value-full)"
    )
    add("--sites", nargs="+", default=DEFAULT_SITES, metavar="SITE", help=about)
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
        "--branch-from",
        type=Path,
        metavar="CHECKPOINT",
        help="start every arm from this run, iter_* or import",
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
    add_verdict_flags(parser)
    add("flags", nargs="*", metavar="-- FLAG", help="Megatron's flags, the same for every run")


def run(args: argparse.Namespace) -> None:
    from ...analysis.evaluation import Settings
    from ...analysis.report.findings import PAGE
    from ...experiments.commands import Slurm
    from ...experiments.comparison.cost import Overheads
    from ...experiments.conduct import Reporting, conduct
    from ...experiments.folder import PLAN
    from ...experiments.planning import Experiment, PlannedArm
    from ...experiments.processes import failures, is_done

    if args.jobs < 1:
        raise DirgeoError(f"--jobs must be 1 or more, not {args.jobs}.")
    with explaining("--launcher and --slurm are split as a shell would", kinds=(ValueError,)):
        launcher, options = shlex.split(args.launcher), shlex.split(args.slurm or "")
    sites = [] if args.arm and args.sites is DEFAULT_SITES else args.sites
    arms = [*map(PlannedArm.of_sites, sites), *map(PlannedArm.parse, args.arm)]
    experiment = Experiment(
        args.output, arms, args.flags, args.seeds, args.lr, args.branch_from, args.ramp_steps
    )
    overheads = Overheads.parse(args.overhead)
    overheads.check_names([arm.name for arm in arms if arm.name != experiment.baseline])
    own = FolderKind("an earlier `dirgeo ab`", lambda entries: any(PLAN in x.name for x in entries))
    check_output_folder(args.output, True, own)
    if args.slurm is not None:
        slurm = Slurm(options, launcher)
        runs, notes = experiment.open()
        if jobs := [slurm.job(run) for run in runs if not is_done(run.folder)]:
            if args.json:
                console.print_json({"jobs": jobs})
            else:
                print(*jobs, sep="\n")
            for note in (*notes, *(f"Warning: {text}" for text in slurm.warnings()), *failures(runs)):
                console.note(note)
            console.note("Submit these. When they have ended, run this command again for the report.")
            return
    device, dtype = device_and_dtype(argparse.Namespace(device=None, dtype=None))
    reporting = Reporting(args.tasks, Settings(device=device, dtype=dtype), overheads, args.ignore_setting)
    with ProgressDisplay() as progress:
        findings = conduct(experiment, launcher, args.jobs, reporting, progress)
    console.print_findings(findings, args.json)
    console.note(f"Wrote {args.output / PAGE}")
