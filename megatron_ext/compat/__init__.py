"""Patch other libraries. The folders say when a patch applies, and each patch says why it is needed."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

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

    Megatron-Core 0.19 and 0.20 get only those that let them run with no GPU.
    """
    import torch

    require_version("megatron-core", *OLDER_MEGATRONS, MEGATRON_VERSION)
    is_older = str(version_of("megatron-core")).startswith(OLDER_MEGATRONS)
    if is_older and not hasattr(torch.jit, "script"):  # torch 2.16 has dropped it, and they name it
        vars(torch.jit)["script"] = lambda function: function
    import_module(".muon", __name__).install()
    if not torch.cuda.is_available():
        import_module(".without_gpu.gpu_libraries", __name__).hide_gpu_libraries()
        import_module(".without_gpu.cuda_calls", __name__).install()
    for name in () if is_older else (".always", ".without_te"):
        group = import_module(name, __name__)
        for module in iter_modules(group.__path__):
            import_module(f".{module.name}", group.__name__).install()
