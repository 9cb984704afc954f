"""Read the curves that a run wrote to TensorBoard."""

from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

Curve = dict[int, float]

TRAINING_LOSS = "lm loss"
VALIDATION_LOSS = "lm loss validation"


def read_curves(folder: Path) -> dict[str, Curve]:
    """Tag -> step -> value. Where a restarted run repeats a step, its later value stands."""
    latest: dict[str, dict[int, tuple[float, float]]] = {}
    for path in folder.glob("*tfevents*"):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    points = latest.setdefault(value.tag, {})
                    if event.step not in points or event.wall_time >= points[event.step][0]:
                        points[event.step] = event.wall_time, value.simple_value
    return {tag: {step: points[step][1] for step in sorted(points)} for tag, points in latest.items()}
