"""Read a run's launches from its TensorBoard log. This is for runs that kept no record."""

import ast
import json
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from ..checkpoints.record import ARGUMENT, RAMP_KEY, edit_of_argument
from ..geometry.ramp import Ramp
from ..run_record import TOKENS, Curve, LaunchRecord, joined_curves

EVENT_FILES = "*tfevents*"
_TEXT = "/text_summary"


def read_curves(folder: Path) -> dict[str, Curve]:
    """Return tag -> step -> value, over all launches."""
    return joined_curves(_read_files(folder))


def logged_launches(folder: Path, skipped: Collection[str | None] = ()) -> list[LaunchRecord]:
    """Return a launch for each event file whose name is not in `skipped`, oldest first."""
    launches = _read_files(folder, skipped)
    for launch in launches:
        _take_edit(launch, folder)
    return launches


def _take_edit(launch: LaunchRecord, folder: Path) -> None:
    """Set the launch's edit and ramp from its logged settings. Megatron's own script logs no edit."""
    if stored := launch.settings.get(RAMP_KEY):
        launch.ramp = Ramp.from_dict(stored)
        launch.edit = launch.ramp.end
    elif argument := launch.settings.get(ARGUMENT):
        launch.edit = edit_of_argument(argument, folder)


def _typed(text: str) -> Any:
    """Parse an argument that Megatron logged with `str`, into the types that a run's record uses."""
    with suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(text)
        # A split such as 90,10,0 is text, though Python would read it as a tuple.
        if not isinstance(value, tuple) or text.startswith("("):
            return json.loads(json.dumps(value))
    return text


def _read_files(folder: Path, skipped: Collection[str | None] = ()) -> list[LaunchRecord]:
    paths = [path for path in sorted(folder.glob(EVENT_FILES)) if path.name not in skipped]
    return sorted(map(_read_file, paths), key=lambda launch: launch.time)


def _read_file(path: Path) -> LaunchRecord:
    launch = LaunchRecord(0.0, event_file=path.name)
    for event in LegacyEventFileLoader(str(path)).Load():
        launch.time = launch.time or event.wall_time
        for value in event.summary.value:
            if (tag := value.tag).endswith(_TEXT):
                launch.start = launch.start if launch.settings else event.step
                launch.settings[tag.removesuffix(_TEXT)] = _typed(value.tensor.string_val[0].decode())
            elif value.HasField("simple_value"):
                # Keep the first value, because Megatron logs the test loss last, under the validation tag.
                launch.curves.setdefault(tag, {}).setdefault(event.step, value.simple_value)
    launch.last_step = launch.settings.get("train_iters")
    if "batch-size" in launch.curves and (length := launch.settings.get("seq_length")):
        _count_tokens(launch, launch.curves["batch-size"], length)
    return launch


def _count_tokens(launch: LaunchRecord, batch_sizes: Curve, length: int) -> None:
    """Add the curve of tokens to `launch`. The batch size can change, and is logged for only some steps."""
    launch.start_tokens = tokens = launch.start * next(iter(batch_sizes.values())) * length
    counts, last = {}, launch.start
    for step, size in batch_sizes.items():
        tokens += size * length * (step - last)
        counts[last := step] = tokens
    launch.curves[TOKENS] = counts
