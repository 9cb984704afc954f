"""List the edits that a sweep measures. The defaults are the paper's grid, scope and layers."""

from dataclasses import dataclass

from ...errors import DirgeoError
from ...geometry.edit import DROP_DIAGONAL, NONE, SITES, VALUE_SITES, Edit
from ...geometry.selection import ALL

SWEPT_SITES = tuple(site for site in SITES if site not in (NONE, DROP_DIAGONAL))


@dataclass(frozen=True)
class Grid:
    """Each scale varies while the other stays at 1. `drop-diagonal` has no scales, and is one point."""

    sites: tuple[str, ...] = (*SWEPT_SITES, DROP_DIAGONAL)
    parallel_scales: tuple[float, ...] = (-1.0, -0.5, 0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 3.0)
    perp_scales: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0)
    scope: str = "joint"
    layers: str = "1:"
    heads: str = ALL

    def edits(self) -> list[Edit]:
        """Each setting once, the unedited model first. It stands for scales of 1 at every site."""
        if self.heads != ALL and (others := [site for site in self.sites if site not in VALUE_SITES]):
            raise DirgeoError(f"{others[0]} acts after the heads are mixed. With --heads, name value sites.")
        scales = [(scale, 1.0) for scale in sorted(self.parallel_scales) if scale != 1]
        scales += [(1.0, scale) for scale in sorted(self.perp_scales) if scale != 1]
        edits = [
            Edit(site, parallel, perp, self.scope, self.layers, self.heads)
            for site in self.sites
            for parallel, perp in ([(0.0, 1.0)] if site == DROP_DIAGONAL else scales)
        ]
        if not edits:
            raise DirgeoError("Scales of 1 change nothing, so there is nothing to sweep. Add another scale.")
        return list(dict.fromkeys([Edit(NONE), *edits]))
