"""Add the edit to a Megatron-Core layer spec, or to a recipe of Megatron-Bridge."""

from .bridge import edit_recipe
from .spec import add_edit

__all__ = ["add_edit", "edit_recipe"]
