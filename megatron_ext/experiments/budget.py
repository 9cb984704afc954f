"""Price an A/B before it trains, and propose the sizes and seeds with which it would reach its target."""

import math
from dataclasses import dataclass

from ..geometry.edit import NONE, Edit
from .comparison.verdict import USUAL_SEEDS
from .flags import SITE, Flags
from .folder import Plan, Reporting, RunEntry
from .ladder.reach import FURTHEST_REACH, Target, sizes_to_add
from .overheads import EVERY_ARM, Overheads
from .preflight import computes_of


@dataclass(frozen=True)
class ProposedSize:
    name: str | None
    """None for the one size of an A/B without --size."""
    is_new: bool
    parameters: float
    """A sixth of the FLOPs for a token, which is close to the number of active parameters."""
    tokens: float
    flops: float
    """`parameters`, `tokens` and `flops` are for one run."""
    seeds: int
    runs: int
    gpu_hours: float | None
    """The total for all runs of this size."""


def gpu_hours(entry: RunEntry, overheads: Overheads) -> float | None:
    """Return the GPU-hours that a run takes at the speed that `dirgeo qualify` measured."""
    if not (entry.tokens and entry.flops_per_token and overheads.flops_per_second):
        return None
    edit = Edit(Flags(entry.arm_flags).values(SITE) or NONE)
    for_every_arm = 0 if edit.is_none else overheads.by_arm.get(EVERY_ARM, overheads.of_edit(edit) or 0)
    share = overheads.by_arm.get(entry.arm, for_every_arm)
    return entry.tokens * entry.flops_per_token * (1 + share) / overheads.flops_per_second / 3600


def ladder_for_target(plan: Plan, reporting: Reporting) -> list[ProposedSize]:
    """Return the planned sizes and the sizes to add, smallest first, or nothing if they cannot be known."""
    computes, target = computes_of(plan), reporting.target
    if not target or len(computes) < len({entry.size for entry in plan.runs.values()}):
        return []
    if target.is_multiple and target.amount > FURTHEST_REACH:
        return []
    planned_seeds = len({entry.seed for entry in plan.runs.values()})
    seeds = planned_seeds if planned_seeds > 1 else USUAL_SEEDS
    largest = max(computes, key=computes.__getitem__)

    def like(size: str | None, factor: float = 1, name: str | None = None) -> ProposedSize:
        """Return a size with `factor` times the compute of a planned one."""
        kinds = {entry.kind: entry for entry in plan.runs.values() if entry.size == size}.values()
        base = next(entry for entry in kinds if entry.arm == plan.baseline)
        hours = [gpu_hours(entry, reporting.overheads) for entry in kinds]
        assert base.tokens and base.flops_per_token
        growth = _model_growth(base.flops_per_token / 6, computes[size], factor, target)
        return ProposedSize(
            name=name or size,
            is_new=name is not None,
            parameters=base.flops_per_token / 6 * growth,
            tokens=base.tokens * factor / growth,
            flops=computes[size] * factor,
            seeds=seeds,
            runs=seeds * len(kinds),
            gpu_hours=sum(filter(None, hours)) * seeds * factor if all(hours) else None,
        )

    added = sizes_to_add(list(computes.values()), target.compute(computes[largest]))
    new = [like(largest, x / computes[largest], f"new-{number}") for number, x in enumerate(added, 1)]
    return sorted([*map(like, computes), *new], key=lambda size: size.flops)


def _model_growth(parameters: float, compute: float, factor: float, target: Target) -> float:
    """Return the factor on a size's parameters, for `factor` times its compute.

    A larger size is interpolated toward the target's model. If that is unknown, model and data grow equally.
    """
    if factor <= 1 or not target.parameters or target.amount <= compute * factor:
        return math.sqrt(factor)
    return (target.parameters / parameters) ** math.log(factor, target.amount / compute)
