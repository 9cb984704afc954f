"""Train each arm with paired seeds, and say whether it helps.

Megatron's flags come last, after --. Run it again to resume: finished runs are skipped, and more seeds, arms
or rates are added.
"""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import DirgeoError, explaining
from ...files import FolderKind, check_output_folder
from ..shared import console
from ..shared.model_flags import device_and_dtype
from ..shared.progress import ProgressDisplay
from ..shared.verdict_flags import add_verdict_flags

if TYPE_CHECKING:
    from ...experiments.planning import Experiment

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
    about = (
        "a size of a ladder and its own flags, with its length and rate; repeat it. Every arm trains at each"
    )
    add("--size", action="append", default=[], metavar="NAME='FLAGS'", help=about)
    about = (
        "also export each run, and measure on this text its loss by position and with 8- and 4-bit weights"
    )
    add("--probe", type=Path, metavar="FILE", help=about)
    add("--dry-run", action="store_true", help="list the runs and count their tokens, and write nothing")
    add_verdict_flags(parser)
    add("flags", nargs="*", metavar="-- FLAG", help="Megatron's flags, the same for every run")


def run(args: argparse.Namespace) -> None:
    from ...analysis.evaluation import Settings
    from ...analysis.report.findings import PAGE
    from ...experiments.comparison.cost import Overheads
    from ...experiments.conduct import Reporting, conduct
    from ...experiments.ladder.trend import Target

    if args.jobs < 1:
        raise DirgeoError(f"--jobs must be 1 or more, not {args.jobs}.")
    with explaining("--launcher and --slurm are split as a shell would", kinds=(ValueError,)):
        launcher, options = shlex.split(args.launcher), shlex.split(args.slurm or "")
    experiment = _experiment(args)
    overheads, target = Overheads.parse(args.overhead), Target.parse(args.target) if args.target else None
    overheads.check_names([arm.name for arm in experiment.arms if arm.name != experiment.baseline])
    if args.size and (len(args.size) < 3 or args.seeds < 2):
        console.note(
            "Warning: A compute multiplier needs two sizes and two seeds, and a forecast three sizes. "
            "You can add them later."
        )
    if args.dry_run:
        _print_plan(experiment, args.json)
    elif args.slurm is None or not _print_jobs(experiment, options, launcher, args.json):
        device, dtype = device_and_dtype(argparse.Namespace(device=None, dtype=None))
        scoring = Settings(device=device, dtype=dtype)
        reporting = Reporting(args.tasks, scoring, overheads, args.ignore_setting, (), args.probe, target)
        with ProgressDisplay() as progress:
            findings = conduct(experiment, launcher, args.jobs, reporting, progress)
        console.print_findings(findings, args.json)
        console.note(f"Wrote {args.output / PAGE}")


def _experiment(args: argparse.Namespace) -> "Experiment":
    from ...experiments.design import PlannedArm, named_flags
    from ...experiments.folder import PLAN
    from ...experiments.planning import Experiment

    sites = [] if args.arm and args.sites is DEFAULT_SITES else args.sites
    arms = [*map(PlannedArm.of_sites, sites), *map(PlannedArm.parse, args.arm)]
    sizes = [named_flags(text, "--size", "small='--num-layers 4'") for text in args.size]
    grid = args.seeds, args.lr, args.branch_from, args.ramp_steps, sizes
    experiment = Experiment(args.output, arms, args.flags, *grid)
    own = FolderKind("an earlier `dirgeo ab`", lambda entries: any(PLAN in x.name for x in entries))
    check_output_folder(args.output, True, own)
    return experiment


def _print_plan(experiment: "Experiment", as_json: bool) -> None:
    from ...experiments.processes import is_done

    plan, runs, notes = experiment.plan()
    rows = [(run.folder.name, run.tokens(plan.step or 0), is_done(run.folder)) for run in runs]
    left = [tokens for _, tokens, done in rows if not done]
    total = sum(filter(None, left)) if all(left) else None
    for note in notes:
        console.note(note)
    if as_json:
        listed = [dict(zip(("name", "tokens", "done"), row, strict=True)) for row in rows]
        console.print_json({"runs": listed, "runs_to_train": len(left), "tokens_to_train": total})
        return
    cells = [
        (name, f"{tokens:,}" if tokens else "", "done" if done else "to train") for name, tokens, done in rows
    ]
    console.print_table(["run", "tokens", "state"], cells)
    lacking = "To count their tokens, give --seq-length, and --train-samples or a fixed --global-batch-size."
    print(
        f"{len(left)} of {len(rows)} runs to train.",
        lacking if total is None else f"They have {total:,} tokens.",
    )


def _print_jobs(experiment: "Experiment", options: list[str], launcher: list[str], as_json: bool) -> bool:
    """Tell whether any run needs a job."""
    from ...experiments.commands import Slurm
    from ...experiments.processes import failures, is_done

    slurm = Slurm(options, launcher)
    runs, notes = experiment.open()
    if not (jobs := [slurm.job(run) for run in runs if not is_done(run.folder)]):
        return False
    if as_json:
        console.print_json({"jobs": jobs})
    else:
        print(*jobs, sep="\n")
    for note in (*notes, *(f"Warning: {text}" for text in slurm.warnings()), *failures(runs)):
        console.note(note)
    console.note("Submit these. When they have ended, run this command again for the report.")
    return True
