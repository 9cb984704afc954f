"""Set CUDA_DEVICE_MAX_CONNECTIONS for tensor and context parallelism on GPUs before Blackwell.

On these GPUs Megatron needs the value 1, so that a collective starts before the matmul that overlaps it.
CUDA reads the variable when it starts, and importing Megatron can start CUDA. So this module runs first. It
cannot use Megatron's parser, or ask torch about the GPU.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence

VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"
BLACKWELL = 10
SPLITS = ("--tensor-model-parallel-size", "--context-parallel-size")
WANT_MANY_CONNECTIONS = ("--use-torch-fsdp2", "--use-megatron-fsdp", "--overlap-moe-expert-parallel-comm")


def limit_connections(flags: Sequence[str]) -> list[str]:
    """Set the variable if these flags need it and the user has not. Return notes on what was done."""
    if VARIABLE in os.environ or not _wants_one_connection(flags):
        return []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return []  # too late to take effect; it would only hide the fault from Megatron's own check
    if not _has_gpu_before_blackwell():
        return []
    os.environ[VARIABLE] = "1"
    return [f"set {VARIABLE}=1, which tensor and context parallelism need before Blackwell"]


def _wants_one_connection(flags: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in SPLITS:
        parser.add_argument(flag, nargs="?", default="1")  # a bad value is for Megatron's parser to report
    sizes = vars(parser.parse_known_args(flags)[0]).values()
    return any(size != "1" for size in sizes) and not set(WANT_MANY_CONNECTIONS) & set(flags)


def _has_gpu_before_blackwell() -> bool:
    """Ask nvidia-smi. If that fails, return False: Megatron's own check then asks for the variable."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        capabilities = subprocess.check_output(query, text=True, timeout=60).split()
        return min(map(float, capabilities)) < BLACKWELL
    except (OSError, subprocess.SubprocessError, ValueError):
        return False
