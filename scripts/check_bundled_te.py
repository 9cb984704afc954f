"""Check that Transformer Engine imports, that Megatron finds it, and that no CUDA library is loaded twice.

It needs no GPU, and runs no kernel: `python3 bundle/run.py -m scripts.check_bundled_te`.
"""

import re
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import torch

from megatron_ext.versions import describe_versions

SINGLE_LIBRARIES = re.compile(r"/\S+/(libcudnn|libcublas|libcublasLt|libnccl|libcudart)\.so\S*")


def main() -> None:
    # After torch, which loads the NCCL that Transformer Engine links to.
    import_module("transformer_engine.pytorch")
    extension = import_module("transformer_engine_torch")
    print(describe_versions())
    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}")
    print(f"{extension.__file__} has cuDNN {extension.get_cudnn_version()}")

    loaded = defaultdict(set)
    for found in SINGLE_LIBRARIES.finditer(Path("/proc/self/maps").read_text()):
        loaded[found[1]].add(found[0])
    faults = [f"{name} is loaded twice: {sorted(paths)}" for name, paths in loaded.items() if len(paths) > 1]
    if not import_module("megatron.core.extensions.transformer_engine").HAVE_TE:
        faults.append("Megatron does not find Transformer Engine")
    if not import_module("megatron.core.ssm.gated_delta_net").HAVE_FLA:
        faults.append("Megatron does not find the delta rule's kernels")
    import_module("deepspeed")
    if faults:
        sys.exit("\n".join(faults))
    print("Megatron finds Transformer Engine and the delta rule's kernels, and DeepSpeed imports.")


if __name__ == "__main__":
    main()
