"""Peak memory of exclude-self attention, forward and backward, as the context grows tenfold."""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.cli import console
from megatron_ext.geometry import reference
from megatron_ext.geometry.attention import edited_attention
from megatron_ext.geometry.projection import Projection
from megatron_ext.geometry.torch_attention import torch_kernel

LENGTHS = (800, 2000, 4000, 8000)
LONGEST_DENSE = 2000
HEADS, DIM = 6, 64

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def fused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return edited_attention(query, key, value, torch_kernel(query, key, DIM**-0.5), Projection(), True)


def dense(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return reference.attention(query, key, value, DIM**-0.5, "value-exclude-self")


def peak_bytes(attend: Attend, length: int) -> int:
    """By torch's CPU allocator, which also serves the kernels' own scratch space."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        inputs = [torch.randn(length, 1, HEADS, DIM, requires_grad=True) for _ in range(3)]
        torch.autograd.grad(attend(*inputs).sum(), inputs)
        del inputs
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = json.loads(trace.read_text())["traceEvents"]
    return max(event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for length in LENGTHS:
        peak = peak_bytes(fused, length)
        plain = f"{peak_bytes(dense, length) / 2**20:.1f}" if length <= LONGEST_DENSE else ""
        rows.append([length, f"{peak / 2**20:.1f}", f"{peak / length / 2**10:.1f}", plain])
    console.print_table(["context", "peak MiB", "KiB a token", "dense reference, MiB"], rows)


if __name__ == "__main__":
    main()
