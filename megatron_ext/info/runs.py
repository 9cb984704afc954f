"""Describe a run from its latest checkpoint and the last lines of each launch in its record."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoints.history import HISTORY_KEY
from ..checkpoints.locate import CHECKPOINTS, NON_PERSISTENT, iteration_of, tracked_folder
from ..checkpoints.owner import Owner
from ..checkpoints.run_config import RUN_CONFIG, read_run_config
from ..checkpoints.summary import FAMILY_KEY, Summary, parent_in, summary_of
from ..config_file import CONFIG_FILE, read_config
from ..errors import DirgeoError
from ..run_record import RECORD, STEP_TIME, TOKENS, TRAINING_LOSS, LaunchRecord, read_launches, surviving

RUNNING = "running"
_PEAK_FLOPS = {
    "GB200": 2500e12,
    "B200": 2250e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
}
"""Words in a GPU's name -> its dense bf16 FLOP/s, from NVIDIA's data sheets. The first match is used."""


def describe_checkpoint(folder: Path) -> Summary:
    summary = summary_of(folder)
    return summary if summary.family else replace(summary, family=_family_of(folder))


def _family_of(folder: Path) -> str | None:
    """Find the family that an export would choose. The imports for this take a few seconds."""
    from ..convert.megatron.checkpoint import Checkpoint
    from ..matching.choice import match_family
    from ..matching.saved_settings import SavedSettings

    with suppress(DirgeoError):
        saved = Checkpoint.read(folder)
        preferred = saved.origin.model_type if saved.origin else None
        settings = SavedSettings(saved.arguments, saved.model_config)
        return match_family(settings, 1, None, preferred, (), saved.edit.is_none).family.name
    return None


def describe_run(folder: Path) -> dict[str, Any] | None:
    """Describe the run in `folder`, or return None if there is no run.

    `folder` may be a --save folder, a record, or a folder that holds them.
    """
    saved = next(filter(None, map(_latest, (folder, folder / CHECKPOINTS))), None)
    record = next((path for path in _records(folder, saved) if any(path.glob("launch-*"))), None)
    launches = _of_this_run(folder, read_launches(record, only_ends=True)) if record else []
    live = next((launch for launch in reversed(launches) if launch.is_running and launch.settings), None)
    last = live or next(reversed(surviving(launches) or [x for x in launches if x.settings]), None)
    if saved is None and last and (save := last.settings.get("save")) and Path(save).is_absolute():
        saved = _latest(Path(save))
    if not (saved or launches):
        return None
    # The steps that a killed launch trained after its last save are lost, so they do not count.
    if saved and not live:
        summary = describe_checkpoint(saved)
    elif last and not live and not last.ending:
        summary = _of_launch(replace(last, curves={}))
    else:
        summary = _of_launch(last) if last else Summary()
    facts = {
        **summary.facts(),
        "state": RUNNING if live else _state(launches, last),
        "last_step": last.last_step if last else None,
        "loss": last.curves.get(TRAINING_LOSS, {}).get(summary.step or 0) if last else None,
        "launches": len(launches),
        "last_save": saved and _save(saved),
    }
    return facts | _pace(live) if live else facts


def _of_this_run(folder: Path, launches: list[LaunchRecord]) -> list[LaunchRecord]:
    """Keep only this run's launches. Runs that share a --tensorboard-dir share a record too."""
    for root in (folder, folder / CHECKPOINTS):
        if owner := Owner.of(root):
            own = owner.run
            return [x for x in launches if (x.settings.get(HISTORY_KEY) or {}).get("run", own) == own]
    return launches


def _latest(root: Path) -> Path | None:
    homes = [root, root / NON_PERSISTENT]
    if (owner := Owner.of(root)) and owner.non_persistent:
        homes.append(Path(owner.non_persistent))
    found = [tracked_folder(root)] if root.is_dir() else []
    for home in homes[1:]:
        with suppress(DirgeoError):
            found.append(tracked_folder(home))
    return max(filter(None, found), key=iteration_of, default=None)


def _records(folder: Path, saved: Path | None) -> Iterator[Path]:
    """Yield the places where the run's record may be, the nearest first."""
    yield from (folder, *(folder / home / RECORD for home in (".", "tensorboard", CHECKPOINTS)))
    for home in (folder, folder / CHECKPOINTS):
        with suppress(DirgeoError):
            flags = {entry.flag: entry.values for entry in read_config(home / CONFIG_FILE)}
            yield from map(Path, flags.get("--dirgeo-record") or ())
            yield from (Path(board, RECORD) for board in flags.get("--tensorboard-dir") or ())
    if saved and (board := ((read_run_config(saved) or {}).get("logger") or {}).get("tensorboard_dir")):
        yield Path(board, RECORD)


def _of_launch(launch: LaunchRecord) -> Summary:
    step = max(launch.curves.get(TRAINING_LOSS, ()), default=launch.start)
    return Summary(
        step=step,
        tokens=int(launch.curves.get(TOKENS, {}).get(step, launch.start_tokens)),
        edit=launch.ramp.edit_at(step) if launch.ramp else launch.edit,
        ramp=launch.ramp,
        parent=parent_in(launch.settings),
        family=launch.settings.get(FAMILY_KEY),
    )


def _state(launches: list[LaunchRecord], last: LaunchRecord | None) -> str | None:
    """Say how the run ended. If it has trained, ignore launches that were refused or trained nothing."""
    if ending := (last or launches[-1]).ending if launches else None:
        return str(ending)
    return "killed" if launches else None


def _save(folder: Path) -> dict[str, Any]:
    written = (folder / RUN_CONFIG if (folder / RUN_CONFIG).exists() else folder).stat().st_mtime
    return {"step": iteration_of(folder), "folder": str(folder), "seconds_ago": round(time.time() - written)}


def _pace(launch: LaunchRecord) -> dict[str, Any]:
    """Return the speed and the time left, measured on the latest steps, without validations and saves.

    A launch's first step is left out, because it compiles.
    """
    times, tokens = launch.curves.get(STEP_TIME, {}), launch.curves.get(TOKENS, {})
    steps = [step for step in times if step - 1 in tokens]
    if not (seconds := sum(times[step] for step in steps)):
        return dict.fromkeys(("tokens_per_second", "share_of_peak_flops", "seconds_left"))
    rate = sum(tokens[step] - tokens[step - 1] for step in steps) / seconds
    device, ranks = launch.hardware.get("device", ""), launch.hardware.get("ranks", 1)
    peak = next((flops for name, flops in _PEAK_FLOPS.items() if name in device), None)
    return {
        "tokens_per_second": rate,
        "share_of_peak_flops": peak
        and launch.flops_per_token
        and rate * launch.flops_per_token / (peak * ranks),
        "seconds_left": launch.last_step and round((launch.last_step - steps[-1]) * seconds / len(steps)),
    }
