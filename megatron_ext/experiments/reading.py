"""Find runs in folders, and read each from its record or its TensorBoard log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..analysis.curves import EVENT_FILES, logged_launches
from ..checkpoints.history import HISTORY_KEY, Change, History
from ..checkpoints.locate import CHECKPOINTS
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
from .folder import PLAN, STOPPED_BY_NAN, TENSORBOARD, Plan
from .runs import Beginning, Phase, Run, definition_of
from .stored_scores import with_scores


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Read runs with their scores. If a folder is not a run, read the runs that it holds or plans."""
    found: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise DirgeoError(
                f"{folder} is not a folder. Pass a run's folder, or the --output of `dirgeo ab`."
            )
        inside = [folder] if _is_run(folder) else _runs_inside(folder)
        if not inside:
            raise DirgeoError(
                f"{folder} has no dirgeo training record and no TensorBoard log. Pass a run that was "
                f"trained with --tensorboard-dir, or a folder whose logs are in {TENSORBOARD}/."
            )
        found += inside
    distinct = {folder.resolve(): folder for folder in found}.values()
    return _with_plans([with_scores(read_run(folder)) for folder in distinct])


def _with_plans(runs: Sequence[Run]) -> list[Run]:
    """Attach the planned entry to each run that is in an A/B's folder."""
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
    is_running = bool(every) and every[-1].is_running
    if not launches or TOKENS not in curves:
        known = next((launch for launch in reversed(every) if "seed" in launch.settings), None)
        if known is None:
            return Run(folder, Edit(NONE), None, ending=ending, cause=cause, is_running=is_running)
        launches, curves = [known], {}
    first, last = launches[0], launches[-1]
    entered = [first, *(later for earlier, later in pairwise(launches) if _changes_edit(earlier, later))][-1]
    *earlier_phases, phase = _phases(launches)
    # Step times from other hardware cannot be compared with the present ones.
    moved = max((b.start for a, b in pairwise(launches) if a.hardware != b.hardware), default=-1)
    if times := {step: x for step, x in curves.pop(STEP_TIME, {}).items() if step > moved}:
        curves[STEP_TIME] = times
    identities = {(launch.edit, launch.settings.get("seed")) for launch in launches}
    return Run(
        folder=folder,
        edit=last.edit,
        seed=first.settings["seed"],
        settings=last.settings,
        curves=curves,
        ramp=phase.ramp,
        earlier=tuple(earlier_phases),
        origin=_origin(first),
        start=entered.start,
        start_tokens=curves.get(TOKENS, {}).get(entered.start, entered.start_tokens),
        last_step=last.last_step,
        first_losses=entered.first_losses,
        ending=ending,
        cause=cause,
        is_running=is_running,
        changes=list(_changes(launches)),
        warnings=list(dict.fromkeys(text for launch in launches for text in launch.warnings)),
        holds_another_run=any(
            launch.has_trained and (launch.edit, launch.settings.get("seed")) not in identities
            for launch in every
        ),
        hardware=last.hardware,
        parameters=last.parameters,
        peak_memory=max((launch.peak_memory for launch in launches if launch.peak_memory), default=None),
        flops_per_token=last.flops_per_token,
    )


def _changes_edit(earlier: LaunchRecord, later: LaunchRecord) -> bool:
    """Return whether `later` starts a new edit.

    A ramp that removes the run's edit does not count, even if a resume added that ramp.
    """
    takes_out = later.ramp and later.edit.is_none and later.ramp.start == earlier.edit
    return earlier.edit != later.edit and not takes_out


def _phases(launches: Sequence[LaunchRecord]) -> list[Phase]:
    """Return the stretches of a run in which it had one edit and one ramp."""
    phases: list[Phase] = []
    for launch in launches:
        # A launch that resumes after the end of a ramp no longer records it.
        if phases and launch.edit == phases[-1].edit and launch.ramp in (None, phases[-1].ramp):
            continue
        if phases:
            before = phases.pop()._replace(until=launch.start)
            # A new ramp starts from the earlier edit, and so describes the earlier steps too.
            if before.ramp or not (launch.ramp and launch.ramp.start == before.edit):
                phases.append(before)
        phases.append(Phase(launch.edit, launch.ramp))
    return phases


def _origin(first: LaunchRecord) -> Beginning:
    settings = first.settings
    if stored := settings.get(HISTORY_KEY):
        history = History.from_dict(stored)
        parent = history.ancestors[-1] if history.ancestors else None
        return Beginning(
            first.start, history.run, parent and parent.run, parent and parent.step, _path(settings)
        )
    return Beginning(first.start, path=_path(settings))


def _path(settings: dict[str, Any]) -> str | None:
    """Return the folder from which a run took its first weights, unless that is the run's --save folder."""
    load = settings.get("load")
    return load if load and load != settings.get("save") else settings.get("pretrained_checkpoint")


def _ending(folder: Path, every: list[LaunchRecord], kept: list[LaunchRecord]) -> tuple[Ending | None, str]:
    """Return the latest ending. A launch that fails before its first step undoes no earlier result."""
    if (folder / STOPPED_BY_NAN).exists():
        return Ending.DIVERGED, "Megatron stopped it because of a NaN."
    since = [launch for launch in every if not kept or launch.time >= kept[-1].time]
    final = [launch for launch in since if launch.ending in (Ending.FINISHED, Ending.DIVERGED)]
    latest = (final or since or [LaunchRecord(0)])[-1]
    return latest.ending, latest.cause


def _changes(launches: Sequence[LaunchRecord]) -> Iterator[Change]:
    for earlier, later in pairwise(launches):
        if earlier.settings != later.settings:
            old, new = definition_of(earlier.settings), definition_of(later.settings)
            yield from (Change(later.start, x.name, x.old, x.new) for x in old.differences(new))
