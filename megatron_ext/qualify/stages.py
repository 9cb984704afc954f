"""List the stages, and define what a stage is given and returns. Importing this loads no heavy library."""

from collections.abc import Callable, Sequence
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
    """The check should have run here, but it ran out of time, was killed, or could not start."""
    UNAVAILABLE = "unavailable"
    """This machine lacks what the check needs, such as a GPU or Transformer Engine."""


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str
    values: dict[str, Any] = field(default_factory=dict)
    """The figures behind `detail`, for the JSON report."""


type Checks = dict[str, Callable[[], Result]]
"""A stage's checks by name, in the order in which they run."""


LAYOUT_KINDS = ("tensor", "pipeline", "optimizer", "context", "experts", "zero")


@dataclass(frozen=True)
class Job:
    """The ranks that the `layouts` stage trains on."""

    ranks: int
    hang_seconds: float
    """How long a launch may make no progress."""
    kinds: Sequence[str] = LAYOUT_KINDS
    processes: int = 1
    """How many ranks this machine may run at once, over all launches."""
    rank: int | None = None
    """Under srun or torchrun, the rank of this task. None where this process starts all the ranks."""
    local_rank: int = 0


@dataclass(frozen=True)
class Context:
    device: str
    deadline: float
    """The value of `time.monotonic()` at which the stage is killed."""
    scratch: Path
    python: Sequence[str] = ()
    """The command that runs a script, for a stage that needs a second process."""
    job: Job | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


class Unavailable(Exception):
    """Raised by a stage or a check that does not apply to this machine. The message says what it needs."""


@dataclass(frozen=True)
class Stage:
    name: str
    function: str
    """`module:function`, which takes a `Context` and `arguments`, and returns `Checks`."""
    arguments: tuple[str, ...] = ()
    weight: float = 190
    """Its share of the time limit, as the seconds that it may take on a GPU with cold caches."""
    timed: bool = False
    """A timed stage has the GPU to itself. The others check correctness, and may run side by side."""
    whole_job: bool = False
    """It runs on every rank of the job, and with no other stage beside it."""


_CORRECTNESS = f"{__package__}.correctness.backends"
_TRAINING = f"{__package__}.correctness.training"
_SPEED = f"{__package__}.speed.targets"
_OTHER_SITES = ("value-exclude-self", "residual-attn", "residual-mlp")

LAYOUTS = Stage("layouts", f"{__package__}.layouts.stage:check_layouts", weight=1200, whole_job=True)
MEETING = "the ranks meet"
"""The first check of `LAYOUTS`."""

STAGES = (
    Stage("doctor", f"{_CORRECTNESS}:doctor"),
    Stage("torch-bf16", f"{_CORRECTNESS}:torch_attention", ("bfloat16",)),
    Stage("cudnn-bf16", f"{_CORRECTNESS}:cudnn_attention", ("bfloat16",)),
    Stage("qkv-path", f"{_CORRECTNESS}:fused_qkv_path"),
    Stage("train-value-full", f"{_TRAINING}:eager", ("value-full",)),
    Stage("train-other-sites", f"{_TRAINING}:eager", _OTHER_SITES),
    Stage("graphs-torch", f"{_CORRECTNESS}:torch_attention_in_graphs"),
    Stage("graphs-cudnn", f"{_CORRECTNESS}:cudnn_attention_in_graphs"),
    *(
        Stage(f"train-graphs-{name}", f"{_TRAINING}:in_graphs", arguments)
        for name, arguments in {
            "local": ("--cuda-graph-impl local", "plain", *_OTHER_SITES),
            "te": ("--cuda-graph-impl transformer_engine", "plain", "value-full", "residual-attn"),
            "iteration": ("--cuda-graph-impl full_iteration", "fused", *_OTHER_SITES),
            "optimizer": ("--optimizer-cuda-graph", "fused", "value-full"),
        }.items()
    ),
    Stage("torch-fp16", f"{_CORRECTNESS}:torch_attention", ("float16",)),
    Stage("torch-fp32", f"{_CORRECTNESS}:torch_attention", ("float32",)),
    Stage("cudnn-fp16", f"{_CORRECTNESS}:cudnn_attention", ("float16",)),
    Stage("te-without-cudnn", f"{_CORRECTNESS}:transformer_engine_without_cudnn"),
    LAYOUTS,
    Stage("kernels", f"{_SPEED}:kernels", weight=90, timed=True),
    Stage("launches", f"{_SPEED}:launches", weight=25, timed=True),
    # Last, because it alone can use whatever time the others leave.
    Stage("step", f"{_SPEED}:step", weight=165, timed=True),
)
