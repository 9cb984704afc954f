"""Read what a run wrote to TensorBoard, and keep the steps that led to its last weights."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

Curve = dict[int, float]

TRAINING_LOSS = "lm loss"
VALIDATION_LOSS = "lm loss validation"
EVENT_FILES = "*tfevents*"
_TEXT = "/text_summary"
_LENGTH = struct.Struct("<Q")
_HEADER, _FOOTER = 12, 4  # of a record: its length and two checksums


@dataclass
class LaunchLog:
    """One launch of a run, which is one event file."""

    time: float = 0.0
    start: int = 0
    """The step that it resumed from."""
    arguments: dict[str, str] = field(default_factory=dict)
    """As Megatron printed them."""
    curves: dict[str, Curve] = field(default_factory=dict)
    is_abandoned: bool = False
    """Whether a later launch went back to its start, or before."""


def read_log(folder: Path, tags: bytes = b"") -> tuple[dict[str, Curve], list[LaunchLog]]:
    """Return tag -> step -> value, and the launches that trained, oldest first.

    `tags` is a regular expression that the wanted events must hold. Skipping the others saves time.
    """
    wanted = re.compile(b"|".join([tags, _TEXT.encode(), b"brain.Event"]))
    curves: dict[str, Curve] = {}
    launches: list[LaunchLog] = []
    for launch in sorted(
        (_read_file(path, wanted) for path in folder.glob(EVENT_FILES)), key=lambda x: x.time
    ):
        if TRAINING_LOSS not in launch.curves or not launch.arguments:
            # As when a finished run is launched again, and validates once more on other batches.
            curves |= {tag: curve | curves.get(tag, {}) for tag, curve in launch.curves.items()}
            continue
        curves = {tag: {s: x for s, x in curve.items() if s <= launch.start} for tag, curve in curves.items()}
        curves |= {tag: curves.get(tag, {}) | curve for tag, curve in launch.curves.items()}
        for earlier in launches:
            earlier.is_abandoned |= earlier.start >= launch.start
        launches.append(launch)
    return {tag: dict(sorted(curve.items())) for tag, curve in curves.items() if curve}, launches


def _read_file(path: Path, wanted: re.Pattern[bytes]) -> LaunchLog:
    launch = LaunchLog()
    for event in _events(path.read_bytes(), wanted):
        launch.time = launch.time or event.wall_time
        for value in event.summary.value:
            if (tag := value.tag).endswith(_TEXT):
                launch.start = launch.start if launch.arguments else event.step
                launch.arguments[tag.removesuffix(_TEXT)] = value.tensor.string_val[0].decode()
            elif value.HasField("simple_value"):
                # The first value stands: Megatron logs the test loss last, under validation's tag.
                launch.curves.setdefault(tag, {}).setdefault(event.step, value.simple_value)
    return launch


def _events(data: bytes, wanted: re.Pattern[bytes]) -> Iterator[Any]:
    """Decode the wanted records, up to any that a kill cut short. TensorBoard's reader is much slower."""
    start, last, length_at, search = _HEADER, len(data) - _FOOTER, _LENGTH.unpack_from, wanted.search
    while start <= last and (end := start + length_at(data, start - _HEADER)[0]) <= last:
        if search(data, start, end):
            try:
                yield Event.FromString(data[start:end])
            except DecodeError:
                return
        start = end + _FOOTER + _HEADER
