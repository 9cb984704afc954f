"""What a stage is given, and what its checks return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    """A wrong result, or a crash inside a check of correctness."""
    MISSED = "missed target"
    MEASURED = "measured"
    """A figure that has no target, or that comes from a CPU."""
    NOT_MEASURED = "not measured"
    """It should have run here. It was cut, killed, or unable to start."""
    UNAVAILABLE = "unavailable"
    """This machine lacks what it needs, such as a GPU or Transformer Engine."""


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str
    values: dict[str, Any] = field(default_factory=dict)
    """The figures behind `detail`, for the JSON report."""


type Checks = dict[str, Callable[[], Result]]
"""A stage's checks by name, in the order in which they run."""


@dataclass(frozen=True)
class Context:
    device: str
    deadline: float
    """The value of `time.monotonic()` at which the stage is killed."""
    scratch: Path

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


class Unavailable(Exception):
    """Raised by a stage or a check that does not apply to this machine. The message says what it needs."""
