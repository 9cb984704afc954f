"""Find the iteration that a checkpoint folder points at, by Megatron's own rules.

torch is imported only where a file needs it, so that `dirgeo info` answers at once.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ..errors import DirgeoError
from .history import history_of

TEXT_TRACKER = "latest_checkpointed_iteration.txt"
STATE_TRACKER = "latest_train_state.pt"
TRAIN_STATE = "train_state.pt"
RELEASE = "release"
NON_PERSISTENT = "non_persistent"
CHECKPOINTS = "checkpoints"
"""The --save folder within a run's folder, as `dirgeo ab` and the examples lay it out."""
SAVED_AGAIN = ".saved-again"
"""The folder for a second save of the same step. The new checkpoint then replaces the first one."""


def save_folder(path: Path) -> Path:
    """Return the --save folder within a run's folder, or `path` if it has none or is one itself."""
    return path / CHECKPOINTS if (path / CHECKPOINTS).is_dir() and not saved_iterations(path) else path


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def iteration_of(folder: Path) -> int:
    """Return the number under which Megatron finds an iteration folder, as --ckpt-step takes it.

    People renumber folders. `step_of` says when one was saved.
    """
    if (number := folder.name.removeprefix("iter_")).isdecimal():
        return int(number)
    return 0 if folder.name == RELEASE else step_of(folder)


def step_of(folder: Path) -> int:
    """Return the step at which an iteration folder was saved, whatever it is named now."""
    from .metadata import saved_state

    step = saved_state(folder).get("iteration")
    return step if isinstance(step, int) else int(train_state_of(folder).get("step", 0))


def train_state_of(folder: Path) -> dict[str, Any]:
    """Read Megatron's counts of steps and samples. Empty for older checkpoints, which use `args`."""
    if not (folder / TRAIN_STATE).exists():
        return {}
    import torch

    from .metadata import reading

    with reading(folder / TRAIN_STATE) as stream:
        return dict(torch.load(stream, map_location="cpu", weights_only=True))


def tokens_of(folder: Path) -> int:
    """Count the tokens that a run had trained on when it saved an iteration folder."""
    from .metadata import saved_arguments

    arguments = saved_arguments(folder)
    state = vars(arguments or Namespace()) | train_state_of(folder)
    samples, length = int(state.get("consumed_train_samples", 0)), int(state.get("seq_length") or 0)
    return history_of(folder, arguments).tokens_at(samples, length)


def saved_iterations(root: Path) -> list[int]:
    """Every iteration that has a folder, whether or not its save finished."""
    numbers = (folder.name.removeprefix("iter_") for folder in root.glob("iter_*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def tracked_folder(root: Path) -> Path | None:
    """Return the iteration folder that Megatron would load, or None if there is no tracker.

    Args:
        root: a run's `--save` folder.

    Raises:
        DirgeoError: if the tracker is damaged, or points at a folder that is missing.
    """
    # Megatron prefers the state file, and reads the text file only without it.
    tracker = next((root / name for name in (STATE_TRACKER, TEXT_TRACKER) if (root / name).exists()), None)
    if tracker is None:
        return None
    try:
        if tracker.name == STATE_TRACKER and not _trackers_agree(root):
            import torch

            state = torch.load(tracker, map_location="cpu", weights_only=True)
            tracked = RELEASE if state.get("release", False) else str(int(state["step"]))
        else:
            tracked = (root / TEXT_TRACKER).read_text().strip()
        folder = root / RELEASE if tracked == RELEASE else iteration_folder(root, int(tracked))
    except PermissionError:
        raise
    except Exception:  # torch.load has no one error for a damaged file
        raise DirgeoError(f"The tracker {tracker} is damaged. {how_to_track(root)}") from None
    if not folder.is_dir():
        if (second := root / SAVED_AGAIN / folder.name).is_dir():  # a kill came between the two renames
            return second
        raise DirgeoError(f"{tracker} points at {folder}, which is missing. {how_to_track(root)}")
    return folder


def _trackers_agree(root: Path) -> bool:
    """Return whether both trackers point at one step. The state tracker is a copy of its train_state.pt."""
    try:
        step = int((root / TEXT_TRACKER).read_text())
        copied = (iteration_folder(root, step) / TRAIN_STATE).read_bytes() == (
            root / STATE_TRACKER
        ).read_bytes()
    except (OSError, ValueError):
        return False
    return copied


def how_to_track(root: Path, damaged: Path | None = None) -> str:
    """The remedy for a folder whose tracker is missing, or points at nothing usable."""
    others = [step for step in saved_iterations(root) if iteration_folder(root, step) != damaged]
    found = ", ".join(map(str, others[-5:])) or "none"
    return (
        f"To resume from an intact iteration (found: {found}), write its number to {root / TEXT_TRACKER}. "
        f"Also delete {STATE_TRACKER}, if that file exists."
    )
