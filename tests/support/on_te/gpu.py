"""The GPU that Transformer Engine is told about. Megatron, DeepSpeed and dirgeo still see none."""

import os
import sys
from dataclasses import dataclass

import torch

CPU = torch.device("cpu")
AMPERE, HOPPER, RTX_BLACKWELL = (8, 0), (9, 0), (12, 0)
SHOWN_TO = ("transformer_engine.",)
"""The modules that find a GPU, and their tensors on it."""


@dataclass
class Properties:
    major: int
    minor: int
    name: str = "stand-in"
    multi_processor_count: int = 132
    total_memory: int = 80 * 2**30


PROPERTIES = Properties(*map(int, os.environ.get("DIRGEO_TEST_GPU", "9.0").split(".")))


def capability():
    return PROPERTIES.major, PROPERTIES.minor


def set_capability(wanted):
    """Change the GPU of a forked rank.

    On `RTX_BLACKWELL` the statistics of packed sequences are `[batch, heads, longest, 1]`. So they are on
    `AMPERE`, where cuDNN takes packed sequences only from TE 2.21, and TE prefers flash-attn.
    """
    from transformer_engine.pytorch import utils
    from transformer_engine.pytorch.attention.dot_product_attention import dot_product_attention

    PROPERTIES.major, PROPERTIES.minor = wanted
    utils._get_device_compute_capability.cache_clear()
    dot_product_attention._attention_backends["attention_params"] = None


def describe():
    """TE asks what the GPU is while it is imported."""
    torch.cuda.get_device_properties = lambda device=None: PROPERTIES
    torch.cuda.get_device_capability = lambda device=None: capability()
    torch.cuda.get_device_name = lambda device=None: PROPERTIES.name
    torch.cuda.current_device = lambda: CPU


def show_to_transformer_engine():
    """TE asserts that CUDA is there and that its inputs are on it, so the answer depends on who asks."""
    torch.cuda.is_available = _te_is_asking
    torch.Tensor.is_cuda = property(_te_is_asking)
    torch.cuda.Event = lambda *args, **kwargs: torch.cpu.Event()
    torch.cuda.current_device = _current_device
    _dummy_weight_gradients_on_the_cpu()
    _masks_and_generators_on_the_cpu()


def _te_is_asking(tensor=None):
    return sys._getframe(1).f_globals.get("__name__", "").startswith(SHOWN_TO)


def _current_device():
    """Most callers make a tensor on it. These build a device from its number."""
    needs_a_number = "get_dummy_wgrad", "canonicalize_device", "devices_match"
    return 0 if sys._getframe(1).f_code.co_name in needs_a_number else CPU


def _dummy_weight_gradients_on_the_cpu():
    """TE 2.21 makes them on `torch.device("cuda", index)`, with a factory that `cuda_calls` leaves alone."""
    zeros = torch._efficientzerotensor
    torch._efficientzerotensor = lambda *args, device=None, **kwargs: zeros(*args, **kwargs)


def _masks_and_generators_on_the_cpu():
    """The unfused attention moves its padding mask to "cuda", and TE's recomputation saves that generator."""
    from transformer_engine.pytorch import distributed

    def move(tensor, *args, to=torch.Tensor.to, **kwargs):
        return to(tensor, *args, **kwargs | ({"device": CPU} if kwargs.get("device") == "cuda" else {}))

    torch.Tensor.to = move
    distributed._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    distributed._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
