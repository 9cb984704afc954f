"""Read what a run wrote to TensorBoard. Where a restarted run repeats a step, its later value stands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

Curve = dict[int, float]

TRAINING_LOSS = "lm loss"
VALIDATION_LOSS = "lm loss validation"
EVENT_FILES = "*tfevents*"
_TEXT = "/text_summary"


def read_log(folder: Path) -> tuple[dict[str, Curve], list[dict[str, str]]]:
    """Tag -> step -> value, and the arguments of each launch as Megatron printed them, oldest first."""
    curves: dict[str, Curve] = {}
    launches = []
    for path in sorted(folder.glob(EVENT_FILES), key=_start_time):
        arguments: dict[str, str] = {}
        logged: dict[str, Curve] = {}
        for event in _events(path):
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    # The first value stands: Megatron logs the test loss last, under validation's tag.
                    logged.setdefault(value.tag, {}).setdefault(event.step, value.simple_value)
                elif value.tag.endswith(_TEXT):
                    arguments[value.tag.removesuffix(_TEXT)] = value.tensor.string_val[0].decode()
        for tag, curve in logged.items():
            curves.setdefault(tag, {}).update(curve)
        if arguments:
            launches.append(arguments)
    return {tag: dict(sorted(curve.items())) for tag, curve in curves.items()}, launches


def _events(path: Path) -> Iterator[Any]:
    return LegacyEventFileLoader(str(path)).Load()


def _start_time(path: Path) -> float:
    return next((event.wall_time for event in _events(path)), 0.0)
