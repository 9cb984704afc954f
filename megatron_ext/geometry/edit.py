"""Define `Edit`, the one value that goes from the flags to the spec, the checkpoint and the export."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from ..errors import DirgeoError
from ..formats import EDIT
from .selection import ALL, normalise, resolve

NONE = "none"
VALUE_FULL = "value-full"
VALUE_EXCLUDE_SELF = "value-exclude-self"
DROP_DIAGONAL = "drop-diagonal"
RESIDUAL_ATTN = "residual-attn"
RESIDUAL_MLP = "residual-mlp"

VALUE_SITES = (VALUE_FULL, VALUE_EXCLUDE_SELF, DROP_DIAGONAL)
SITES = (NONE, *VALUE_SITES, RESIDUAL_ATTN, RESIDUAL_MLP)
TRAINING_SITES = tuple(site for site in SITES if site != DROP_DIAGONAL)
SCOPES = ("head", "joint")


@dataclass(frozen=True, init=False)
class Edit:
    """Where updates are split against their reference, and how the two parts are scaled.

    Args:
        sites: one site or several, with one value site at most; `"none"` edits nothing.
        parallel_scale: the factor on the part along the reference. 0 removes it.
        perp_scale: the factor on the rest.
        scope: at a value site, `"head"` projects each head alone and `"joint"` all heads as one vector.
        layers: 0-based indices and Python slices, such as `"1:"` or `"0,2,8:12"`, or the indices themselves.
        heads: the query heads that a value site edits, written like `layers`. For analysis only.
    """

    sites: tuple[str, ...]
    parallel_scale: float
    perp_scale: float
    scope: str
    layers: str
    heads: str

    def __init__(
        self,
        sites: str | Iterable[str],
        parallel_scale: float = 0.0,
        perp_scale: float = 1.0,
        scope: str = "head",
        layers: str | int | Iterable[int] | None = ALL,
        heads: str | int | Iterable[int] | None = ALL,
    ) -> None:
        if scope not in SCOPES:
            raise DirgeoError(f"Unknown scope {scope!r}. Choose from {', '.join(SCOPES)}.")
        vars(self).update(
            sites=_checked_sites(sites),
            parallel_scale=_checked_scale(parallel_scale, "parallel"),
            perp_scale=_checked_scale(perp_scale, "perpendicular"),
            scope=scope,
            layers=normalise(layers, "layers"),
            heads=normalise(heads, "heads"),
        )

    @property
    def is_none(self) -> bool:
        return self.sites == (NONE,)

    @property
    def is_for_analysis_only(self) -> bool:
        return DROP_DIAGONAL in self.sites or self.heads != ALL

    @property
    def value_site(self) -> str | None:
        """The site that acts inside attention, if there is one."""
        return next((site for site in self.sites if site in VALUE_SITES), None)

    def layer_indices(self, num_layers: int) -> tuple[int, ...]:
        return resolve(self.layers, num_layers, "layers")

    def head_indices(self, num_heads: int) -> tuple[int, ...]:
        return resolve(self.heads, num_heads, "heads")

    def to_dict(self) -> dict[str, Any]:
        """The stored form: plain JSON types, with a format version."""
        return {"version": EDIT.version, **asdict(self), "sites": list(self.sites)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Edit":
        """Read the stored form. A missing or unknown key is an error: a default could be another edit."""
        if not isinstance(stored, Mapping) or "version" not in stored:
            raise DirgeoError(
                f"The stored edit is damaged: expected a mapping with a version, got {stored!r}."
            )
        settings = EDIT.upgrade(stored, "The stored edit")
        if odd := settings.keys() ^ {field.name for field in fields(cls)}:
            raise DirgeoError(f"The stored edit is damaged: missing or unknown keys {sorted(odd)}.")
        return cls(**settings)

    def __str__(self) -> str:
        if self.is_none:
            return NONE
        details = [f"parallel scale {self.parallel_scale:g}", f"perp scale {self.perp_scale:g}"]
        if self.value_site:
            details.append(f"scope {self.scope}")
        details.append(f"layers {self.layers}")
        if self.heads != ALL:
            details.append(f"heads {self.heads}")
        return f"{' + '.join(self.sites)} ({', '.join(details)})"


def _checked_sites(sites: str | Iterable[str]) -> tuple[str, ...]:
    named = [sites] if isinstance(sites, str) else list(sites)
    choices = f"Choose from {', '.join(SITES)}."
    if not named:
        raise DirgeoError(f"An edit needs a site. {choices}")
    if unknown := [site for site in named if site not in SITES]:
        raise DirgeoError(f"Unknown site {unknown[0]!r}. {choices}")
    ordered = tuple(site for site in SITES if site in named)
    if NONE in ordered and len(ordered) > 1:
        raise DirgeoError(f"Site 'none' cannot be combined with {ordered[1]!r}. Drop one of them.")
    if len(value_sites := [site for site in ordered if site in VALUE_SITES]) > 1:
        raise DirgeoError(
            f"An edit can have only one value site, but this one has {' and '.join(value_sites)}. Keep one."
        )
    return ordered


def _checked_scale(scale: float, name: str) -> float:
    try:
        if math.isfinite(scale):
            return float(scale)
    except TypeError:
        pass
    raise DirgeoError(f"The {name} scale must be a finite number, not {scale!r}.")
