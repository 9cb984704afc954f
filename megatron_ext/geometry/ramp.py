"""Define `Ramp`, which moves a run's scales linearly from one edit to another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..formats import RAMP
from .edit import Edit


def scales_of(edit: Edit) -> tuple[float, float]:
    """Return the parallel and the perpendicular scale. No edit leaves both at 1."""
    return (1.0, 1.0) if edit.is_none else (edit.parallel_scale, edit.perp_scale)


@dataclass(frozen=True)
class Ramp:
    """Step `after + 1` computes `start`, and step `after + steps + 1` is the first to compute `end`."""

    start: Edit
    end: Edit
    after: int
    steps: int

    @staticmethod
    def connects(start: Edit, end: Edit) -> bool:
        """Tell whether every point between two edits is itself an edit: only their scales may differ."""
        same_scales = replace(start, parallel_scale=end.parallel_scale, perp_scale=end.perp_scale)
        return start.is_none or end.is_none or same_scales == end

    @property
    def carrier(self) -> Edit:
        """The edit whose sites and layers are edited on the way."""
        return self.start if self.end.is_none else self.end

    def is_over_at(self, step: int) -> bool:
        return step > self.after + self.steps

    def moved(self, steps: int) -> "Ramp":
        """Return the same ramp for a run that numbers each step `steps` higher."""
        return replace(self, after=self.after + steps)

    def ended_by(self, step: int) -> "Ramp":
        """Return the ramp, moved back if necessary so that it is over at `step`."""
        return replace(self, after=min(self.after, step - self.steps - 1))

    def edit_at(self, step: int) -> Edit:
        """Return the edit that a training step computes, and that the checkpoint of that step has."""
        if self.is_over_at(step):
            return self.end
        done = max(step - 1 - self.after, 0) / self.steps
        old, new = scales_of(self.start), scales_of(self.end)
        parallel, perp = (a + done * (b - a) for a, b in zip(old, new, strict=True))
        return replace(self.carrier, parallel_scale=parallel, perp_scale=perp)

    def to_dict(self) -> dict[str, Any]:
        return RAMP.stamp({**vars(self), "start": self.start.to_dict(), "end": self.end.to_dict()})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Ramp":
        fields = RAMP.upgrade(stored, "The stored ramp")
        return cls(
            Edit.from_dict(fields["start"]), Edit.from_dict(fields["end"]), fields["after"], fields["steps"]
        )

    def __str__(self) -> str:
        return (
            f"from {self.start} at step {self.after + 1} to {self.end} at step {self.after + self.steps + 1}"
        )
