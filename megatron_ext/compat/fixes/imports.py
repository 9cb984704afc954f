"""Supply the names that Megatron looks for in other libraries. Apply these before Megatron is imported."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import torch

from ...versions import version_of
from .. import OLDER_MEGATRONS


def find_emerging_optimizers() -> None:
    """Let Megatron find Muon, Lion and SOAP in the released emerging-optimizers.

    Upstream: Megatron imports SOAP from a module that release 0.3 has under an older name. If that fails, it
    goes on as if the whole package were missing.
    """
    wanted = "emerging_optimizers.legacy_soap"
    if wanted not in sys.modules and find_spec("emerging_optimizers") and not find_spec(wanted):
        sys.modules[wanted] = import_module("emerging_optimizers.soap.soap")


def restore_jit_script() -> None:
    """Let Megatron-Core 0.19 and 0.20 import beside a recent torch.

    Upstream: they name `torch.jit.script`, which torch 2.16 has dropped.
    """
    if str(version_of("megatron-core")).startswith(OLDER_MEGATRONS) and not hasattr(torch.jit, "script"):
        vars(torch.jit)["script"] = lambda function: function


@contextmanager
def without_unused_modelopt() -> Iterator[None]:
    """Keep NVIDIA's ModelOpt out while Megatron is imported. A `--spec` or a script can still import it.

    Upstream: Megatron imports ModelOpt, and only then finds that its own wheel lacks `post_training`, without
    which it makes no use of it. By then each rank has loaded transformers and DeepSpeed, and ModelOpt 0.46
    has crashed on torch 2.16.
    """
    name = "modelopt.torch.distill.plugins.megatron"
    hide = name not in sys.modules and not find_spec("megatron.post_training")
    if hide:
        sys.modules[name] = None  # type: ignore[assignment]  # None makes the import raise
    try:
        yield
    finally:
        if hide:
            del sys.modules[name]


PATCHES = [find_emerging_optimizers, restore_jit_script]
