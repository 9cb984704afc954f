"""Describe each model family in one module. A new module here is found without registering it.

Each defines a `FAMILY`, with its edit points, config rules and tensors. The shared parts are in `common/`.
"""

from importlib import import_module
from pkgutil import iter_modules

from .common.family import ConvertibleFamily, Family

_MODULES = (import_module(f".{found.name}", __name__) for found in iter_modules(__path__) if not found.ispkg)

FAMILIES: dict[str, Family] = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
"""By the `model_type` of transformers, in the alphabetical order of the modules."""
CONVERTIBLE = {name: family for name, family in FAMILIES.items() if isinstance(family, ConvertibleFamily)}
EDIT_POINTS = {name: family.edit_points for name, family in FAMILIES.items()}
