"""Every patch of another library, and nothing else.

A patch says which upstream behaviour needs it, applies only where needed, and checks the upstream version.
"""

from functools import cache
from importlib import import_module

from ..geometry.errors import DirgeoError
from ..versions import version_of

MEGATRON_VERSION = "0.21.0"
MEGATRON_PATCHES = (
    "adam_steps",
    "backend_keys",
    "cpu_initialization",
    "dataset_helpers",
    "latent_attention",
    "latent_gradients",
    "qk_l2_norm",
    "tensor_pickles",
    "token_prediction",
    "torch_adamw",
    "torch_norm",
    "trackers",
)


def require_version(package: str, *supported: str) -> None:
    """Refuse to patch a release that the patch was not written for. "1.2" stands for every 1.2.x."""
    installed = (version_of(package) or "none").partition("+")[0]
    if not any(installed == prefix or installed.startswith(f"{prefix}.") for prefix in supported):
        raise DirgeoError(
            f"dirgeo supports {package} {' and '.join(supported)}, and {installed} is installed. "
            f"Run `pip install '{package}=={supported[-1]}.*'`, and take any other copy off PYTHONPATH."
        )


@cache
def prepare_megatron() -> None:
    """Apply the patches that this machine needs. Call it before anything imports Megatron."""
    import torch

    require_version("megatron-core", MEGATRON_VERSION)
    if not torch.cuda.is_available():
        from .gpu_libraries import hide_gpu_libraries

        hide_gpu_libraries()
        from . import cpu

        cpu.install()
    for name in MEGATRON_PATCHES:
        import_module(f".{name}", __name__).install()
