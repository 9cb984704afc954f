"""Keep the released import path of the demo's `train`."""

from .commands.demo import train

__all__ = ["train"]
