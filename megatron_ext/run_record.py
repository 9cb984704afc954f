"""Write and read a run's record: what each launch did, in the launch script's own words.

A record is a folder. Each launch appends JSON lines to a file of its own, so a kill can cut only the last
line. Any rank that fails adds a line to `faults.jsonl`, since the rank that writes may not know why.
"""

import argparse
import ast
import json
import math
import os
import secrets
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import batched
from pathlib import Path
from typing import Any

from . import log
from .errors import DirgeoError, Diverged, explaining, summarize
from .formats import RUN_RECORD
from .geometry.edit import NONE, Edit
from .geometry.ramp import Ramp
from .redaction import redacted

RECORD, FLAG = "dirgeo-record", "--dirgeo-record"
_LAUNCHES, _FAULTS = "launch-*.jsonl", "faults.jsonl"
_END_BYTES, _END_LINES = 100_000, 50

Curve = dict[int, float]
# A curve has the name that Megatron gives it in TensorBoard.
TRAINING_LOSS, VALIDATION_LOSS = "lm loss", "lm loss validation"
GRADIENT_NORM, STEP_TIME, TOKENS = "grad-norm", "iteration-time", "tokens"
_STEP_CURVES = {"tokens": TOKENS, "loss": TRAINING_LOSS, "grad_norm": GRADIENT_NORM, "seconds": STEP_TIME}

# Measure of a layer's geometry -> its title in a figure.
MEASURES = {
    "value-parallel-ratio": "Parallel ratio, value",
    "attn-parallel-ratio": "Parallel ratio, attention",
    "mlp-parallel-ratio": "Parallel ratio, MLP",
    "self-attention-weight": "Self-attention weight",
}


def tag_prefix(measure: str) -> str:
    """Return the start of the names of a measure's curves. The layer's number follows it."""
    return f"dirgeo/{measure}/layer-"


class Ending(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"
    """On purpose, before its last step: by a signal or a limit on time or steps."""
    DIVERGED = "diverged"
    TRANSIENT_FAULT = "transient fault"
    """A step gave a NaN, but gave a number when Megatron repeated it."""
    FAILED = "failed"


@dataclass
class LaunchRecord:
    """One launch of a run. One that failed before it was set up has only a time and an ending."""

    time: float
    start: int = 0
    """The step that it resumed from."""
    start_tokens: float = 0
    last_step: int | None = None
    """The step at which the run is meant to end."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Megatron's arguments and dirgeo's, in JSON's types. `RunDefinition.of` reads them."""
    id: str | None = None
    resumed: str | None = None
    """The id of the launch whose checkpoint this launch resumed from. None if that launch has no id."""
    warnings: list[str] = field(default_factory=list)
    path: Path | None = None
    """Its file in the record. None if it was read from a TensorBoard log."""
    edit: Edit = field(default_factory=lambda: Edit(NONE))
    """The edit that the launch trains toward."""
    ramp: Ramp | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    first_losses: dict[str, float] = field(default_factory=dict)
    """The validation losses before its first step."""
    hardware: dict[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    flops_per_token: float | None = None
    """Forward and backward, by Megatron's count."""
    peak_memory: int | None = None
    event_file: str | None = None
    """The TensorBoard file of the same launch."""
    ending: Ending | None = None
    """None if it was killed or is still running, and in a TensorBoard log."""
    cause: str = ""

    @property
    def has_trained(self) -> bool:
        return TRAINING_LOSS in self.curves and bool(self.settings)

    @property
    def is_running(self) -> bool:
        """Return whether the launch's process still holds its lock on the file. False without file locks."""
        if self.ending or not self.path:
            return False
        with suppress(OSError), self.path.open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
        return False


class RecordWriter:
    """Appends one launch's lines. If the disk fails, the record ends but training continues."""

    def __init__(self, folder: Path, **header: Any) -> None:
        with explaining(f"Cannot write the run's record in {folder}", f"Pass {FLAG} DIR.", (OSError,)):
            folder.mkdir(parents=True, exist_ok=True)
            self.path = folder / _LAUNCHES.replace(
                "*", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
            )
            self._file = self.path.open("ab", buffering=0)
        with suppress(OSError):  # some file systems have no locks
            os.lockf(self._file.fileno(), os.F_TLOCK, 0)
        self.write(**RUN_RECORD.stamp({"time": time.time(), **header}))

    def write(self, **entry: Any) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(_line(entry))
        except OSError as error:
            log.warn(
                f"cannot write to the run's record {self.path}, so recording stops: {error}", every_rank=True
            )
            with suppress(OSError):
                self._file.close()

    def sync(self) -> None:
        """Flush the lines to disk, so that they survive a machine's crash as the checkpoint does."""
        with suppress(OSError, ValueError):
            os.fsync(self._file.fileno())


def stored_number(value: float) -> float | str:
    """Return a finite number as it is, and a NaN or an infinity as text, since JSON cannot hold them."""
    return value if math.isfinite(value) else str(value)


def record_fault(folder: Path, started: float, error: BaseException) -> None:
    """Record why this rank, which began at `started`, failed. A failure to write never hides `error`."""
    cause = str(error) if isinstance(error, DirgeoError) else f"{type(error).__name__}: {summarize(error)}"
    if isinstance(error, SystemExit):  # as when Megatron's parser has printed its own message
        cause = f"A rank exited with {error.code!r}. The end of its output says why."
    ending = Ending.DIVERGED if isinstance(error, Diverged) else Ending.FAILED
    entry = {"started": started, "time": time.time(), "rank": os.environ.get("RANK", "0")}
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _FAULTS).open("ab", buffering=0) as file:
            # It starts a new line, since a killed rank may have left half of one.
            file.write(b"\n" + _line(RUN_RECORD.stamp({**entry, "ending": ending, "cause": redacted(cause)})))


@contextmanager
def recording_faults(arguments: Sequence[str], started: float) -> Iterator[None]:
    """Record an error in the --dirgeo-record folder, even if no other flag can be read."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(FLAG, nargs="?", type=Path)
    folder = parser.parse_known_args(arguments)[0].dirgeo_record
    try:
        yield
    except (Exception, SystemExit) as error:
        if folder and not (isinstance(error, SystemExit) and not error.code):
            record_fault(folder, started, error)
        raise


def _line(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def read_launches(folder: Path, only_ends: bool = False) -> list[LaunchRecord]:
    """Return the launches in a record, oldest first. With `only_ends`, each has only its last steps."""
    with explaining(f"The record {folder} is damaged", "Restore it.", (KeyError, TypeError, ValueError)):
        launches = [
            launch for path in sorted(folder.glob(_LAUNCHES)) if (launch := _read_launch(path, only_ends))
        ]
        faults = [RUN_RECORD.upgrade(entry, folder / _FAULTS) for entry in _entries(folder / _FAULTS)]
        launches.sort(key=lambda launch: launch.time)
        # The first rank to fail has the cause. The others fail because it has gone.
        for fault in sorted(faults, key=lambda fault: fault["time"]):
            place = bisect_right(launches, fault["time"], key=lambda launch: launch.time)
            if not place or launches[place - 1].time < fault["started"]:
                launches.insert(place, LaunchRecord(fault["time"]))
                place += 1
            if (own := launches[place - 1]).ending is None:
                own.ending, own.cause = Ending(fault["ending"]), fault["cause"]
    return launches


def _entries(path: Path, only_ends: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the complete lines. A kill or a full disk can leave half a line, or a run of zeros."""
    if not path.exists():
        return
    lines = (_ends(path) if only_ends else path.read_bytes()).decode("utf-8-sig", "replace").splitlines()
    for block in batched(lines, 1000):  # twice as fast as parsing each line alone
        try:
            yield from json.loads(f"[{','.join(block)}]")
        except ValueError:
            for line in block:
                with suppress(ValueError):
                    yield json.loads(line)


def _ends(path: Path) -> bytes:
    """Return the header, the settings and the last lines."""
    with path.open("rb") as file:
        first = file.readline() + file.readline()
        file.seek(max(path.stat().st_size - _END_BYTES, file.tell()))
        return first + b"".join(file.readlines()[-_END_LINES:])


def _read_launch(path: Path, only_ends: bool) -> LaunchRecord | None:
    entries = _entries(path, only_ends)
    if (first := next(entries, None)) is None:
        return None
    header = RUN_RECORD.upgrade(first, path)
    launch = LaunchRecord(header["time"], hardware=header["hardware"], event_file=header["event_file"])
    launch.path = path
    curves: dict[str, Curve] = defaultdict(dict)
    for entry in entries:
        if "loss" in entry:
            for key, tag in _STEP_CURVES.items():
                if entry[key] is not None:
                    curves[tag][entry["step"]] = float(entry[key])
        elif "measured" in entry:
            for tag, value in entry["measured"].items():
                # Keep the first value: Megatron validates the last step twice, on other batches.
                curves[tag].setdefault(entry["step"], float(value))
        elif "settings" in entry:
            launch.start, launch.start_tokens = entry["step"], entry["tokens"]
            launch.last_step, launch.parameters = entry["last_step"], entry["parameters"]
            launch.flops_per_token = entry.get("flops_per_token")
            launch.id, launch.resumed = entry.get("launch"), entry.get("resumed")
            launch.settings = entry["settings"] if launch.id else _with_containers(entry["settings"])
            launch.warnings += [
                x.removeprefix("WARNING: ") for x in entry.get("notes", ()) if "WARNING: " in x
            ]
            launch.edit = Edit.from_dict(entry["edit"])
            launch.ramp = entry["ramp"] and Ramp.from_dict(entry["ramp"])
        elif "warnings" in entry:
            launch.warnings += entry["warnings"]
        elif "first_losses" in entry:
            launch.first_losses |= {tag: float(value) for tag, value in entry["first_losses"].items()}
        elif "peak_memory" in entry:
            launch.peak_memory = entry["peak_memory"]
        elif "ending" in entry:
            launch.ending, launch.cause = Ending(entry["ending"]), entry["cause"]
    launch.curves = dict(curves)
    return launch


def _with_containers(settings: dict[str, Any]) -> dict[str, Any]:
    """Parse the tuples, dicts and lists that an older launch (one with no id) stored as Python text."""
    parsed = dict(settings)
    for name, value in settings.items():
        if isinstance(value, str) and value.startswith(("(", "[", "{")):
            with suppress(ValueError, SyntaxError):
                parsed[name] = ast.literal_eval(value)
    return parsed


def latest_step(folder: Path, since: float) -> tuple[int, int, float] | None:
    """Return the step, the last step and the loss of a launch that has written since that time."""
    path = max(folder.glob(_LAUNCHES), key=lambda path: path.stat().st_mtime, default=None)
    if path is None or path.stat().st_mtime < since:
        return None
    with suppress(ValueError, KeyError):
        if (launch := _read_launch(path, only_ends=True)) and launch.last_step and launch.has_trained:
            step = _last_step(launch)
            return step, launch.last_step, launch.curves[TRAINING_LOSS][step]
    return None


def surviving(launches: Iterable[LaunchRecord]) -> list[LaunchRecord]:
    """Return the launches that trained a run's last weights: its line of descent. Both come oldest first."""
    every = list(launches)
    places = {launch.id: place for place, launch in enumerate(every) if launch.id}
    line: list[LaunchRecord] = []
    place = _last_of_the_run(every)
    while place is not None:
        launch = every[place]
        if launch.has_trained and (not line or launch.start < line[-1].start):
            line.append(launch)
        parent = places.get(launch.resumed) if launch.resumed else _parent_by_step(every, place)
        place = parent if parent is not None and parent < place else None
    return line[::-1]


def _last_of_the_run(launches: Sequence[LaunchRecord]) -> int | None:
    """Return the index of the run's last launch. Launches with --save win, since only they leave weights."""
    trained = [place for place, launch in enumerate(launches) if launch.has_trained]
    if not trained:
        return None
    last = max(trained, key=lambda place: (bool(launches[place].settings.get("save")), place))
    # If a later launch resumed from beyond this launch's last step, this launch was a false start.
    reached = _last_step(launches[last])
    later = range(len(launches) - 1, last, -1)
    return next((place for place in later if launches[place].start > reached), last)


def _parent_by_step(launches: Sequence[LaunchRecord], place: int) -> int | None:
    """Find the launch that saved a checkpoint with no launch id: the last launch that trained that step."""
    step, nearest = launches[place].start, None
    for earlier in reversed(range(place if step else 0)):
        launch = launches[earlier]
        if launch.has_trained and launch.start < step:
            # A TensorBoard log may lack a launch's last steps.
            if launch.path is None or _last_step(launch) >= step:
                return earlier
            nearest = earlier if nearest is None else nearest
    return nearest


def _last_step(launch: LaunchRecord) -> int:
    return max(launch.curves[TRAINING_LOSS], default=launch.start)


def joined_curves(launches: Iterable[LaunchRecord]) -> dict[str, Curve]:
    """Return the steps that led to a run's last weights. A resume discards the steps after its start."""
    every = list(launches)
    line = surviving(every)
    curves: dict[str, Curve] = defaultdict(dict)
    for launch, end in zip(line, [*(later.start for later in line[1:]), math.inf], strict=False):
        # Earlier releases counted the samples of earlier launches at this launch's sequence length.
        shift = curves[TOKENS].get(launch.start, launch.start_tokens) - launch.start_tokens
        for tag, curve in launch.curves.items():
            added = shift if tag == TOKENS else 0
            curves[tag].update((step, value + added) for step, value in curve.items() if step <= end)
    ids = {None, *(launch.id for launch in line)}
    for launch in every:
        if not launch.has_trained and launch.resumed in ids:
            # It can only add a validation that is missing, as when a kill came just after the last save.
            for tag, curve in launch.curves.items():
                for step, value in curve.items():
                    curves[tag].setdefault(step, value)
    return {tag: dict(sorted(curve.items())) for tag, curve in curves.items() if curve}
