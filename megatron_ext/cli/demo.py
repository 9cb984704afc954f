"""Re-export the demo's `train`, which existing programs import from here."""

from .commands.demo import train

__all__ = ["train"]
