"""dirgeo: rescale the parallel and perpendicular parts of a transformer's updates."""

from .errors import DirgeoError
from .geometry.edit import Edit

__version__ = "0.3.0"
__all__ = ["DirgeoError", "Edit"]
