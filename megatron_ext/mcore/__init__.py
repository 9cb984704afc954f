"""Add the edit to a Megatron-Core layer spec."""

from .spec import add_edit

__all__ = ["add_edit"]
