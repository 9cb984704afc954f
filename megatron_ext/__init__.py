"""dirgeo: rescale the parallel and perpendicular parts of a transformer's updates."""

from .geometry.edit import Edit
from .geometry.errors import DirgeoError

__all__ = ["DirgeoError", "Edit"]
