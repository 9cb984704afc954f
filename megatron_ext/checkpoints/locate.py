"""Find the iteration that a checkpoint folder points at, by Megatron's own rules."""

from pathlib import Path

import torch

from ..errors import DirgeoError

TEXT_TRACKER = "latest_checkpointed_iteration.txt"
STATE_TRACKER = "latest_train_state.pt"
RELEASE = "release"


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def saved_iterations(root: Path) -> list[int]:
    """Every iteration that has a folder, whether or not its save finished."""
    numbers = (folder.name.removeprefix("iter_") for folder in root.glob("iter_*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def tracked_folder(root: Path) -> Path | None:
    """Return the folder that Megatron would load from `root`, or None if there is no tracker."""
    # Megatron prefers the state file, and reads the text file only without it.
    tracker = next((root / name for name in (STATE_TRACKER, TEXT_TRACKER) if (root / name).exists()), None)
    if tracker is None:
        return None
    try:
        if tracker.name == STATE_TRACKER:
            state = torch.load(tracker, map_location="cpu", weights_only=True)
            tracked = RELEASE if state.get("release", False) else str(int(state["step"]))
        else:
            tracked = tracker.read_text().strip()
        folder = root / RELEASE if tracked == RELEASE else iteration_folder(root, int(tracked))
    except PermissionError:
        raise
    except Exception:  # torch.load has no one error for a damaged file
        raise DirgeoError(f"The tracker {tracker} is damaged. {how_to_track(root)}") from None
    if not folder.is_dir():
        raise DirgeoError(f"{tracker} points at {folder}, which is missing. {how_to_track(root)}")
    return folder


def how_to_track(root: Path) -> str:
    """The remedy for a folder whose tracker is missing, or points at nothing usable."""
    found = ", ".join(map(str, saved_iterations(root)[-5:])) or "none"
    return (
        f"To go on from a sound iteration (found: {found}), write its number to {root / TEXT_TRACKER} "
        f"and delete {STATE_TRACKER} if it is there."
    )
