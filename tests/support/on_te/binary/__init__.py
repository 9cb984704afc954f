"""A stand-in for `transformer_engine_torch`, TE's compiled extension, in plain torch.

It is no kinder than the binary:
- What the binary refuses raises `RuntimeError` here too.
- So does a tensor whose strides or dtype the binary would take on trust, and misread.
- Memory that the binary leaves uninitialised is NaN.
- A write into an argument bumps no version counter, so autograd does not notice it.

The arguments are those of `csrc/extensions.h` in the `transformer-engine-torch` source package.
tests/stand_ins/test_real_extension.py compares them with the compiled extension's.
"""

# ruff: noqa: F403

from .activations import *
from .attention import *
from .backend_choice import *
from .enums import *
from .fp8 import *
from .fp8_attention import *  # after the 16-bit kernels, which it wraps
from .gemm import *
from .norms import *
from .optimizer import *
from .packed_cp import *
from .rope import *
from .softmax import *
from .unpacking import *


def __getattr__(name):
    """TE names many more kernels and classes while it is imported. They raise when they are called."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*args, **kwargs):
        raise NotImplementedError(f"The stand-in for Transformer Engine's binary has no {name}")

    globals()[name] = type(name, (), {"__init__": refuse}) if name[0].isupper() else refuse
    return globals()[name]
