"""Find runs in folders, and read each from its record or its TensorBoard log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

from ..analysis.curves import EVENT_FILES, logged_launches
from ..analysis.evaluation import Evaluation
from ..errors import DirgeoError
from ..geometry.edit import NONE, Edit
from ..run_record import (
    RECORD,
    STEP_TIME,
    TOKENS,
    Ending,
    LaunchRecord,
    joined_curves,
    read_launches,
    surviving,
)
from ..settings.setting import Effect
from ..settings.table import SETTINGS
from .folder import CHECKPOINTS, PLAN, STOPPED_BY_NAN, TENSORBOARD, ZERO_SHOT, Plan
from .probes import ProbeResult
from .runs import Run

# These say how a launch found its first weights, and so differ between a run's first launch and its resumes.
_OF_THE_START = (
    *("load", "finetune", "pretrained_checkpoint", "ckpt_step", "no_load_optim", "no_load_rng"),
    *("use_checkpoint_args", "do_train", "do_valid", "do_test", "skipped_train_samples"),
)


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A folder that is not a run stands for the runs directly inside it, and for all that it plans."""
    found: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise DirgeoError(
                f"{folder} is not a folder. Name a run's folder, or the --output of `dirgeo ab`."
            )
        inside = [folder] if _is_run(folder) else _runs_inside(folder)
        if not inside:
            raise DirgeoError(
                f"{folder} has no record and no TensorBoard log. Name a run that was trained with "
                f"--tensorboard-dir, or the folder that has it as {TENSORBOARD}/."
            )
        found += inside
    return _with_plans([read_run(x) for x in {folder.resolve(): folder for folder in found}.values()])


def _with_plans(runs: Sequence[Run]) -> list[Run]:
    """Give each run that lies in an A/B's folder what was planned for it."""
    plan_in = cache(Plan.read)

    def planned(run: Run) -> Run:
        plan = plan_in((folder := run.folder.absolute()).parent)
        if not (plan and (entry := plan.runs.get(folder.name))):
            return run
        seed = entry.seed if run.seed is None else run.seed
        return replace(run, seed=seed, entry=entry, is_planned_baseline=entry.arm == plan.baseline)

    return [planned(run) for run in runs]


def _runs_inside(folder: Path) -> list[Path]:
    plan = Plan.read(folder)
    planned = [folder / name for name in plan.runs] if plan else []
    others = (x for x in sorted(folder.iterdir()) if x not in planned and x.name != PLAN)
    return planned + [x for x in others if _is_run(x)]


def _is_run(folder: Path) -> bool:
    return bool(_records(folder) or _log_folder(folder))


def _records(folder: Path) -> list[Path]:
    homes = folder, folder / TENSORBOARD, folder / CHECKPOINTS
    return [home / RECORD for home in homes if (home / RECORD).is_dir()]


def _log_folder(folder: Path) -> Path | None:
    return next((f for f in (folder / TENSORBOARD, folder) if any(f.glob(EVENT_FILES))), None)


def launches_of(folder: Path) -> list[LaunchRecord]:
    """Return a run's launches, oldest first. Only those that kept no record are read from TensorBoard."""
    launches = [launch for record in _records(folder) for launch in read_launches(record)]
    if board := _log_folder(folder):
        launches += logged_launches(board, {launch.event_file for launch in launches})
    return sorted(launches, key=lambda launch: launch.time)


def read_run(folder: Path) -> Run:
    return run_from(folder, launches_of(folder))


def run_from(folder: Path, every: list[LaunchRecord]) -> Run:
    """Join a run's launches, which come oldest first."""
    launches, curves = surviving(every), joined_curves(every)
    ending, cause = _ending(folder, every, launches)
    if not launches or TOKENS not in curves:
        known = next((launch for launch in reversed(every) if "seed" in launch.arguments), None)
        if known is None:
            return Run(folder, Edit(NONE), None, ending=ending, cause=cause)
        launches, curves = [known], {}
    _refuse_mixed(folder, [launch for launch in every if launch.has_trained])
    first, last = launches[0], launches[-1]
    arguments = last.arguments | {
        name: first.arguments[name] for name in _OF_THE_START if name in first.arguments
    }
    settings = {name: value for name, value in arguments.items() if _can_change_a_result(name)}
    # What matters about --load is only whether the run began from someone else's weights.
    is_own = first.arguments.get("load") == first.arguments.get("save")
    settings["load"] = "None" if is_own else first.arguments.get("load", "None")
    entered = [first, *(later for earlier, later in pairwise(launches) if earlier.edit != later.edit)][-1]
    # Only steps of the present edit, on the present hardware, say what it costs.
    moved = [later.start for earlier, later in pairwise(launches) if earlier.hardware != later.hardware]
    times = {step: x for step, x in curves.pop(STEP_TIME, {}).items() if step > max([entered.start, *moved])}
    curves |= {STEP_TIME: times} if times else {}
    return Run(
        folder,
        last.edit,
        int(last.arguments["seed"]),
        settings,
        curves,
        Evaluation.load(folder / ZERO_SHOT) if (folder / ZERO_SHOT).exists() else None,
        last.ramp or entered.ramp,
        entered.start,
        curves.get(TOKENS, {}).get(entered.start, entered.start_tokens),
        last.last_step,
        entered.first_losses,
        ending,
        cause,
        [*_changes(launches)],
        last.hardware,
        last.parameters,
        max((launch.peak_memory for launch in launches if launch.peak_memory), default=None),
        last.flops_per_token,
        ProbeResult.load(folder),
    )


def _ending(folder: Path, every: list[LaunchRecord], kept: list[LaunchRecord]) -> tuple[Ending | None, str]:
    """The latest word stands, but a launch that fails before its first step undoes no earlier result."""
    if (folder / STOPPED_BY_NAN).exists():
        return Ending.DIVERGED, "Megatron stopped it for a NaN."
    since = [launch for launch in every if not kept or launch.time >= kept[-1].time]
    final = [launch for launch in since if launch.ending in (Ending.FINISHED, Ending.DIVERGED)]
    latest = (final or since or [LaunchRecord(0)])[-1]
    return latest.ending, latest.cause


def _refuse_mixed(folder: Path, launches: Sequence[LaunchRecord]) -> None:
    for pair in pairwise(launches):
        earlier, later = ((launch.edit, launch.arguments["seed"]) for launch in pair)
        if earlier != later and pair[1].arguments.get("dirgeo_change_edit") != "True":
            mixed = "; ".join(f"{edit}, seed {seed}" for edit, seed in (earlier, later))
            raise DirgeoError(f"{folder} mixes the logs of several runs: {mixed}. Give each its own folder.")


def _changes(launches: Sequence[LaunchRecord]) -> Iterator[str]:
    for earlier, later in pairwise(launches):
        if earlier.edit != later.edit:
            yield f"the edit from {earlier.edit} to {later.edit} after step {later.start}"
        for name, new in later.arguments.items():
            old = earlier.arguments.get(name, new)
            if old != new and _can_change_a_result(name) and name not in _OF_THE_START:
                yield f"{name} from {old} to {new} after step {later.start}"


def _can_change_a_result(name: str) -> bool:
    """Leave out the edit and the seed, which are what runs are meant to differ in."""
    if setting := SETTINGS.get(name):
        return name != "seed" and setting.effect is not Effect.BOOKKEEPING and not setting.ignored
    return not name.startswith(("_", "dirgeo_"))
