"""Peak memory of exclude-self attention, forward and backward, as the context grows tenfold."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_ext.cli.shared import console
from megatron_ext.geometry import reference
from megatron_ext.geometry.attention import edited_attention
from megatron_ext.geometry.projection import Projection
from megatron_ext.geometry.torch_attention import torch_kernel

from .memory import peak_tensor_bytes

LENGTHS = (800, 2000, 4000, 8000)
LONGEST_DENSE = 2000
HEADS, DIM = 6, 64

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def fused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return edited_attention(query, key, value, torch_kernel(query, key, DIM**-0.5), Projection(), True)


def dense(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return reference.attention(query, key, value, DIM**-0.5, "value-exclude-self")


def peak_bytes(attend: Attend, length: int) -> int:
    def both_ways() -> None:
        inputs = [torch.randn(length, 1, HEADS, DIM, requires_grad=True) for _ in range(3)]
        torch.autograd.grad(attend(*inputs).sum(), inputs)

    return peak_tensor_bytes(both_ways, "cpu")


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
