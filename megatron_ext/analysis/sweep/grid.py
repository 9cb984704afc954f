"""List the edits that a sweep measures. The defaults are the paper's grid, scope and layers."""

from dataclasses import dataclass

from ...errors import DirgeoError
from ...geometry.edit import DROP_DIAGONAL, NONE, SITES, VALUE_FULL, VALUE_SITES, Edit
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
        """Return each edit once. The first is the unedited model, which covers scales of 1 at every site."""
        if self.heads != ALL and (others := [site for site in self.sites if site not in VALUE_SITES]):
            raise DirgeoError(
                f"{others[0]} acts after the attention heads are combined, so it cannot edit single heads. "
                "Use --heads only with value sites."
            )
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


def edit_by_head(
    sites: tuple[str, ...] = (VALUE_FULL,),
    parallel_scales: tuple[float, ...] = (0.0,),
    perp_scales: tuple[float, ...] = (1.0,),
    scope: str = "head",
    layers: str = ALL,
    heads: str = ALL,
) -> Edit:
    """Return the one edit whose heads are mapped. The arguments are those of `Grid`, with other defaults."""
    if len(sites) > 1 or sites[0] not in VALUE_SITES:
        raise DirgeoError(
            f"--by-head needs exactly one value site. Set --site to one of {', '.join(VALUE_SITES)}."
        )
    if len(parallel_scales) > 1 or len(perp_scales) > 1:
        raise DirgeoError(
            "--by-head needs exactly one edit. Pass at most one number each to --parallel-scales and "
            "--perp-scales."
        )
    if scope != "head":
        raise DirgeoError(f"--by-head edits each head alone. Drop --scope {scope}.")
    if parallel_scales == perp_scales == (1,) and sites[0] != DROP_DIAGONAL:
        raise DirgeoError(
            "--parallel-scales and --perp-scales are both 1, which changes nothing. So --by-head has "
            "nothing to measure. Pass another scale."
        )
    return Edit(sites, parallel_scales[0], perp_scales[0], scope, layers, heads)
