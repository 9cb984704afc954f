"""Read a run's stored scores and its probe, and leave out those whose model or task has changed since."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..analysis.evaluation import Evaluation
from ..analysis.evaluation.digests import checkpoint_digest
from ..checkpoints.locate import CHECKPOINTS, tracked_folder
from .folder import ZERO_SHOT
from .probes import ProbeResult
from .runs import Run

CHECKPOINT, TASK_FILES = "checkpoint_digest", "task_files"
"""What `dirgeo ab` adds to the settings of an evaluation."""


def with_scores(run: Run) -> Run:
    """Return the run with the stored results that are still valid."""
    path = run.folder / ZERO_SHOT
    scores, probe = Evaluation.load(path) if path.exists() else None, ProbeResult.load(run.folder)
    if not (scores or probe):
        return run
    weights = weights_digest(run.folder)
    # Results stay valid where the checkpoints have been deleted to save space.
    is_stale_probe = probe and weights and probe.checkpoint not in (None, weights)
    is_stale = scores and (
        scores.rows[0].exported_step not in (None, run.step)
        or scores.rows[0].edit != run.edit_at(run.step)
        or (weights and scores.settings.get(CHECKPOINT) not in (None, weights))
        or _has_changed(scores.settings.get(TASK_FILES, {}))
    )
    return replace(
        run,
        zero_shot=None if is_stale else scores,
        probe=None if is_stale_probe else probe,
        has_stale_scores=bool(is_stale or is_stale_probe),
    )


def weights_digest(folder: Path) -> str | None:
    """Return the digest of a run's latest checkpoint, or None if it has none."""
    latest = tracked_folder(folder / CHECKPOINTS)
    return checkpoint_digest(latest) if latest and latest.is_dir() else None


def file_digests(names: Iterable[str]) -> dict[str, str]:
    """Return the digest of each name that is a file, by its absolute path."""
    paths = (Path(name).absolute() for name in names)
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths if path.is_file()}


def _has_changed(stored: dict[str, str]) -> bool:
    return not file_digests(stored).items() <= stored.items()
