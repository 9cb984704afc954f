"""The stages, in the order in which they run. Importing this loads no heavy library."""

from dataclasses import dataclass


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


_CORRECTNESS = "benchmarks.qualify.correctness"
_TRAINING = "benchmarks.qualify.short_training:checks"
_SPEED = "benchmarks.qualify.speed"

STAGES = (
    Stage("doctor", f"{_CORRECTNESS}:doctor"),
    Stage("torch-bf16", f"{_CORRECTNESS}:torch_attention", ("bfloat16",)),
    Stage("cudnn-bf16", f"{_CORRECTNESS}:cudnn_attention", ("bfloat16",)),
    Stage("train-value-full", _TRAINING, ("value-full",)),
    Stage("train-other-sites", _TRAINING, ("value-exclude-self", "residual-attn", "residual-mlp")),
    Stage("graphs-torch", f"{_CORRECTNESS}:torch_attention_in_graphs"),
    Stage("graphs-cudnn", f"{_CORRECTNESS}:cudnn_attention_in_graphs"),
    Stage("torch-fp16", f"{_CORRECTNESS}:torch_attention", ("float16",)),
    Stage("torch-fp32", f"{_CORRECTNESS}:torch_attention", ("float32",)),
    Stage("cudnn-fp16", f"{_CORRECTNESS}:cudnn_attention", ("float16",)),
    Stage("te-without-cudnn", f"{_CORRECTNESS}:transformer_engine_without_cudnn"),
    Stage("kernels", f"{_SPEED}:kernels", weight=90, timed=True),
    Stage("launches", f"{_SPEED}:launches", weight=25, timed=True),
    # Last, because it alone can use whatever time the others leave.
    Stage("step", f"{_SPEED}:step", weight=165, timed=True),
)
