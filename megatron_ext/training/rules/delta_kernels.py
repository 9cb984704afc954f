"""Say why the kernels of flash-linear-attention cannot run here, and which release to install."""

from importlib import metadata
from importlib.util import find_spec

import torch
from packaging.version import Version

from ...versions import version_of

RELEASE = "0.6.0"
"""Megatron imports two modules that later releases have dropped. Earlier ones fail on Triton 3.9."""
HOPPER = 9


def why_no_delta_kernels(megatron_has_them: bool) -> str | None:
    """The fault as a sentence with no full stop, or None if they can run."""
    found = _installed_release()
    if not megatron_has_them:
        if found is None:
            return "flash-linear-attention is not installed"
        return f"Megatron cannot import its kernels from flash-linear-attention {found}"
    if _triton_is_wrong_here() and not find_spec("tilelang"):
        return (
            f"On this GPU, Triton {version_of('triton')} computes a wrong gradient in "
            "flash-linear-attention. tilelang avoids that, but is not installed"
        )
    return None


def how_to_install() -> str:
    extras = "cuda,tilelang" if _triton_is_wrong_here() else "cuda"
    return f"Run `pip install 'flash-linear-attention[{extras}]=={RELEASE}'`"


def _installed_release() -> str | None:
    """The kernels are in fla-core, on which flash-linear-attention depends."""
    try:
        return metadata.version("fla-core")
    except metadata.PackageNotFoundError:
        return None


def _triton_is_wrong_here() -> bool:
    """Return whether this Triton computes a wrong gradient on this GPU.

    Release 0.6.0 then raises in the first backward pass, unless it can use tilelang for that kernel.
    """
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != HOPPER:
        return False
    return (3, 4) <= Version(version_of("triton") or "0").release < (3, 7, 1)
