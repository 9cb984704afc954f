"""Train each arm with paired seeds, and decide whether to adopt it.

Megatron's flags come last, after --. Run the command again to resume, or to add seeds, arms, rates or sizes.
Finished runs are skipped.
"""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from ... import log
from ...errors import DirgeoError, explaining
from ...files import FolderKind, check_output_folder
from ..shared import console
from ..shared.model_flags import device_and_dtype
from ..shared.progress import ProgressDisplay
from ..shared.verdict_flags import add_verdict_flags, print_report, reporting_of

if TYPE_CHECKING:
    from ...experiments.commands import Slurm
    from ...experiments.folder import Reporting
    from ...experiments.planning import Experiment
    from ...experiments.preflight import CheckedPlan

DEFAULT_SITES = ["none", "value-full"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = (
        "an arm's name and flags, such as qk-norm='--qk-layernorm'. Repeat it for each arm, the baseline "
        "first. An arm without --dirgeo-site has no edit"
    )
    add("--arm", action="append", default=[], metavar="NAME='FLAGS'", help=about)
    about = (
        "one arm for each site, placed before any --arm. Join two sites of one arm with + (default: none "
        "value-full)"
    )
    add("--sites", nargs="+", default=DEFAULT_SITES, metavar="SITE", help=about)
    add(
        "--seeds",
        type=int,
        default=3,
        metavar="N",
        help="the number of seeds, counted up from Megatron's --seed (default %(default)s)",
    )
    add("--output", type=Path, required=True, metavar="DIR", help="the folder for the runs and the report")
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
        help="start every arm from this run, iter_* folder or imported model",
    )
    about = "change the edit gradually over N steps. Each N gives one arm, and 0 changes the edit at once"
    add("--ramp-steps", nargs="+", type=int, default=[0], metavar="N", help=about)
    about = (
        "the command that starts each run, such as 'deepspeed --num_gpus 4' (default: torchrun on all GPUs, "
        "or one process)"
    )
    add("--launcher", default="", metavar="COMMAND", help=about)
    add(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="how many runs train at once. Above 1, their step times are unreliable",
    )
    about = (
        "print an sbatch line for each unfinished run, with these options: --slurm='-N 4 --gpus-per-node 8'"
    )
    add("--slurm", nargs="?", const="", metavar="OPTIONS", help=about)
    about = (
        "a model size's name and flags, including its training length and learning rate. Repeat it for each "
        "size. Every arm trains at every size"
    )
    add("--size", action="append", default=[], metavar="NAME='FLAGS'", help=about)
    about = (
        "also export each run and measure its loss on this text: by position in the context, and with 8- "
        "and 4-bit weights"
    )
    add("--probe", type=Path, metavar="FILE", help=about)
    about = (
        "check everything, list the runs with their tokens, and write nothing. With --target, list the sizes "
        "that are needed to forecast that target. With --overhead qualify.json, count GPU-hours"
    )
    add("--dry-run", action="store_true", help=about)
    about = "do not check Megatron's flags. Use this when the jobs have GPUs or data that this machine lacks"
    add("--skip-flag-check", action="store_true", help=about)
    add_verdict_flags(parser)
    add("flags", nargs="*", metavar="-- FLAG", help="Megatron's flags, the same for every run")


def run(args: argparse.Namespace) -> None:
    from ...analysis.evaluation import Settings
    from ...analysis.report.findings import PAGE
    from ...experiments.commands import Slurm, default_ranks
    from ...experiments.conduct import conduct
    from ...experiments.preflight import Allocation, preflight
    from ...experiments.scores import Scoring

    if args.jobs < 1:
        raise DirgeoError(f"--jobs must be 1 or more, not {args.jobs}.")
    with explaining("Cannot split --launcher or --slurm into shell words", kinds=(ValueError,)):
        launcher, options = shlex.split(args.launcher), shlex.split(args.slurm or "")
    experiment, reporting = _experiment(args), reporting_of(args)
    slurm = None if args.slurm is None else Slurm(options, launcher)
    device, dtype = device_and_dtype(argparse.Namespace(device=None, dtype=None))
    scoring = Scoring(args.tasks, args.probe, Settings(device=device, dtype=dtype))
    job = Allocation(
        ranks=slurm.ranks if slurm else None if launcher else default_ranks(),
        is_elsewhere=bool(slurm or launcher or args.dry_run),
        checks_flags=not args.skip_flag_check,
    )
    checked = preflight(experiment, reporting, scoring, job, console.note, args.dry_run)
    for note in checked.notes:
        console.note(note)
    checked.refuse()
    if args.dry_run:
        _print_plan(experiment, checked, reporting, args.json)
    elif not (slurm and _print_jobs(experiment, checked, reporting, slurm, args.json)):
        with ProgressDisplay() as progress:
            findings = conduct(
                experiment, checked.rehearsals, launcher, args.jobs, scoring, reporting, progress
            )
        console.note(f"Wrote {args.output / PAGE}")
        print_report(findings, args.json)


def _experiment(args: argparse.Namespace) -> "Experiment":
    from ...experiments.design import PlannedArm, named_flags
    from ...experiments.folder import PLAN
    from ...experiments.planning import Experiment

    sites = [] if args.arm and args.sites is DEFAULT_SITES else args.sites
    arms = [*map(PlannedArm.of_sites, sites), *map(PlannedArm.parse, args.arm)]
    sizes = [named_flags(text, "--size", "small='--num-layers 4'") for text in args.size]
    experiment = Experiment(
        output=args.output,
        arms=arms,
        flags=args.flags,
        seeds=args.seeds,
        rates=args.lr,
        branch_from=args.branch_from,
        ramp_steps=args.ramp_steps,
        sizes=sizes,
    )
    own = FolderKind("an earlier `dirgeo ab`", lambda entries: any(PLAN in x.name for x in entries))
    check_output_folder(args.output, True, own)
    return experiment


def _print_plan(
    experiment: "Experiment", checked: "CheckedPlan", reporting: "Reporting", as_json: bool
) -> None:
    from ...experiments.report.budget import budget_of

    plan, runs, notes = experiment.plan(checked.rehearsals)
    for note in notes:
        console.note(note)
    data, blocks = budget_of(plan, runs, reporting)
    if as_json:
        console.print_json(data)
        return
    for table in blocks:
        console.print_table(table.columns, table.rows)
        print(table.caption)


def _print_jobs(
    experiment: "Experiment", checked: "CheckedPlan", reporting: "Reporting", slurm: "Slurm", as_json: bool
) -> bool:
    """Print an sbatch line for each unfinished run. Return False if there is no such run."""
    from ...experiments.processes import failures, is_done

    runs, notes = experiment.open(checked.rehearsals, reporting, are_queued=True)
    if not (jobs := [slurm.job(run) for run in runs if not is_done(run.folder)]):
        return False
    if as_json:
        console.print_json({"jobs": jobs})
    else:
        print(*jobs, sep="\n")
    for warning in slurm.warnings():
        log.warn(warning)
    for note in (*notes, *failures(runs)):
        console.note(note)
    console.note("Submit these jobs. When they have ended, run this command again for the report.")
    return True
