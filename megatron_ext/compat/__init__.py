"""Patch other libraries: `fixes/` changes what a run computes or saves, `without_gpu/` only lets a CPU run.

A patch is a function. Its docstring gives the fault after "Upstream:", and tests/compat/test_patches.py
lists the test that fails once that fault is gone. `prepare_megatron` applies each module's `PATCHES`.
"""

from functools import cache
from importlib import import_module
from typing import Any

from ..quiet import quiet_megatron
from ..versions import version_of
from .patching import require_version

MEGATRON_VERSION = "0.21.0"
OLDER_MEGATRONS = ("0.19", "0.20")
"""`add_edit` works on these too. The launch script and conversion do not."""


def require_pinned_megatron() -> None:
    require_version("megatron-core", MEGATRON_VERSION)


@cache
def prepare_megatron() -> None:
    """Apply the patches that this machine needs. Call it before anything imports Megatron.

    Megatron-Core 0.19 and 0.20 get only the patches that let them run with no GPU.
    """
    import torch

    require_version("megatron-core", *OLDER_MEGATRONS, MEGATRON_VERSION)
    quiet_megatron()
    apply_patches("fixes.imports")
    with import_module(".fixes.imports", __name__).without_unused_modelopt():
        if not torch.cuda.is_available():
            import_module(".without_gpu.libraries", __name__).hide_gpu_libraries()
            apply_patches("without_gpu.cuda_calls")
        if is_pinned():
            mend_gradients()
            mend_token_ids()
            apply_patches(
                "fixes.layers",
                "fixes.delta_net",
                "fixes.optimizers",
                "fixes.optimizer_groups",
                "fixes.checkpoints",
                "fixes.data",
                "fixes.fsdp2",
            )


@cache
def mend_gradients() -> None:
    """Fix the gradients of latent attention and of the global balancing loss.

    This runs only once, because a second patch would scale the gradient again.
    """
    if is_pinned():
        apply_patches("fixes.latent", "fixes.balancing")


@cache
def mend_token_ids() -> None:
    if is_pinned():
        apply_patches("fixes.token_ids")


def mend_sink_gradients(config: Any) -> None:
    """Correct learnt sinks under context parallelism. Other runs do not depend on what this patches."""
    is_shared = config.context_parallel_size > 1 or getattr(config, "dynamic_context_parallel", False)
    if is_shared and config.softmax_type == "learnable" and config.transformer_impl != "local":
        _mend_sinks_once()


@cache
def _mend_sinks_once() -> None:
    apply_patches("fixes.sinks")


def is_pinned() -> bool:
    return str(version_of("megatron-core")).partition("+")[0] == MEGATRON_VERSION


def apply_patches(*modules: str) -> None:
    for module in modules:
        for apply in import_module(f".{module}", __name__).PATCHES:
            apply()
