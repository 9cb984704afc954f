"""Import Transformer Engine over the stand-ins, in the order that works. This changes the whole process."""

import importlib.metadata
import importlib.util
import os
import sys
from contextlib import contextmanager
from unittest import mock

from tests.support.on_te.releases import unpacked


def install(release):
    assert "megatron.core" not in sys.modules, "Megatron looks for TE once, when it is imported"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # With the wheel's metadata beside it. Last, so that it hides nothing else.
    sys.path.append(str(unpacked(release)))

    from tests.support.on_te import apex, binary, flash_attn, gloo, gpu

    sys.modules["transformer_engine_torch"] = binary
    sys.modules["fused_weight_gradient_mlp_cuda"] = apex
    sys.modules["flash_attn"] = sys.modules["flash_attn.flash_attn_interface"] = flash_attn
    gpu.describe()
    _import_transformer_engine()
    _run_megatron_on_the_cpu()
    gpu.show_to_transformer_engine()
    gloo.allow_waiting_twice()
    gloo.allow_a_barrier_on_the_cpu()


def _import_transformer_engine():
    import torch
    import torch._dynamo  # it looks for onnx, and must not find the mock

    if not hasattr(torch.jit, "script"):  # torch 2.16 has dropped it, and TE up to 2.19 names it
        torch.jit.script = lambda function: function
    common = _import_common_without_libraries()
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    package.common = common
    package.TE_DEVICE_TYPE = "cpu"  # from 2.22, TE asks this, and no longer a tensor's `is_cuda`
    with _optional_packages():
        spec.loader.exec_module(package)
        importlib.import_module("transformer_engine.pytorch")  # the package hides an ImportError


def _import_common_without_libraries():
    """`transformer_engine.common` loads the libraries. It goes first, since its parent imports all of TE."""
    (folder,) = importlib.util.find_spec("transformer_engine").submodule_search_locations
    spec = importlib.util.spec_from_file_location("transformer_engine.common", f"{folder}/common/__init__.py")
    common = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, NVTE_PROJECT_BUILDING="1"):  # as while TE is being built
        spec.loader.exec_module(common)
    common.load_framework_extension = lambda framework: None
    return common


@contextmanager
def _optional_packages():
    """What only TE may find: flash-attn's version, and the packages that it imports and never calls here."""
    from tests.support.on_te import flash_attn

    def version(package, installed_version=importlib.metadata.version):
        return flash_attn.__version__ if package == "flash-attn" else installed_version(package)

    unused = [
        name for name in ("flash_attn_2_cuda", "onnx", "onnxscript") if not importlib.util.find_spec(name)
    ]
    sys.modules.update({name: mock.MagicMock() for name in unused})
    with mock.patch.object(importlib.metadata, "version", version):
        yield
    for name in unused:
        del sys.modules[name]


def _run_megatron_on_the_cpu():
    """Now and only now: applied later by `prepare_megatron`, these would hide the GPU from TE again."""
    from megatron_ext.compat import apply_patches
    from megatron_ext.compat.without_gpu import cuda_calls

    apply_patches("without_gpu.cuda_calls")
    cuda_calls.PATCHES.clear()
