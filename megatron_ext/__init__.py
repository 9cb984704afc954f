"""dirgeo: rescale the parallel and perpendicular parts of a transformer's updates."""

from .geometry.edit import Edit
from .geometry.errors import DirgeoError

__version__ = "0.1.0"
__all__ = ["DirgeoError", "Edit"]
