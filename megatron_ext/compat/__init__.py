"""Patch other libraries. The folders say when a patch applies, and each patch says why it is needed."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from .patching import require_version

MEGATRON_VERSION = "0.21.0"


@cache
def prepare_megatron() -> None:
    """Apply the patches that this machine needs. Call it before anything imports Megatron."""
    import torch

    require_version("megatron-core", MEGATRON_VERSION)
    if not torch.cuda.is_available():
        import_module(".without_gpu.gpu_libraries", __name__).hide_gpu_libraries()
        import_module(".without_gpu.cuda_calls", __name__).install()
    for group in (import_module(".always", __name__), import_module(".without_te", __name__)):
        for module in iter_modules(group.__path__):
            import_module(f".{module.name}", group.__name__).install()
