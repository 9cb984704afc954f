"""Keep `CHECKPOINTS` at its released import path."""

from ...experiments.folder import CHECKPOINTS

__all__ = ["CHECKPOINTS"]
