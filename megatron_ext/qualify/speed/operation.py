"""Make the calls that time each site's edit, beside a memory copy and the same edit in plain autograd.

Attention is replaced by tensors made in advance, so that only the edit is timed, with the additions that
its gradients cause. The plain versions of exclude-self stop at the gradient of the log-sum-exp, which no
fused attention accepts as an input. So they do less work: dirgeo's time includes passing it to the kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...geometry import reference
from ...geometry.attention import edited_attention
from ...geometry.functional import edit_residual
from ...geometry.projection import Projection
from ...geometry.qkv.fused import split_qkv
from ...geometry.qkv.passes import Rotary
from .timing import Call

SHAPES = {
    "small": (6, 6, 64),
    "1.4B": (16, 16, 128),
    "2.7B": (20, 20, 128),
    "grouped": (32, 8, 128),
    "wide": (40, 8, 128),
}
"""Query heads, key-value heads and the size of a head."""
TRAFFIC = {"value-full": (5, 6), "value-exclude-self": (10, 10), "residual": (8, 0)}
"""How many times a tensor of the queries' size, and one of the keys' size, is read or written."""
JOINT_TRAFFIC = {"value-full, joint": (6, 6), "value-exclude-self, joint": (10, 10)}
"""The same for the joint scope, which has no plain version here."""
REMOVAL = Projection()
GPU_TOKENS = 65536
"""So many that each tensor is several times the size of the GPU's cache."""
COPY, OURS, COMPILED, EAGER = "copy of the same bytes", "dirgeo", "plain, torch.compile", "plain, eager"


@dataclass
class ReadyAttention:
    """An `AttentionKernel` that costs nothing."""

    output: Tensor
    lse: Tensor
    grads: tuple[Tensor, Tensor, Tensor]
    scale: float

    def forward(self, *qkv: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        return self.output.detach(), self.lse.detach(), ()

    def backward(self, *unused: Any) -> tuple[Tensor, Tensor, Tensor]:
        return self.grads


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: ReadyAttention, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        ctx.kernel = kernel
        ctx.set_materialize_grads(False)
        return kernel.forward(*qkv)[:2]

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernel.grads


def plain_value(o: Tensor, v: Tensor, diagonal: tuple[Tensor, Tensor, Tensor, float] | None) -> Tensor:
    def by_group(x: Tensor) -> Tensor:
        return x.float().unflatten(-2, (v.size(-2), -1))

    y, r = by_group(o), by_group(v)
    if diagonal is None:
        return reference.edit(y, r, 0, 1).flatten(-3, -2).to(o.dtype)
    q, k, lse, scale = diagonal
    message = r * (scale * (by_group(q) * by_group(k)).sum(-1, keepdim=True) - by_group(lse[..., None])).exp()
    return (message + reference.edit(y - message, r, 0, 1)).flatten(-3, -2).to(o.dtype)


def plain_residual(update: Tensor, stream: Tensor) -> Tensor:
    z = stream.float()
    return (z + reference.edit(update.float(), z, 0, 1)).to(stream.dtype)


def bytes_per_token(site: str, shape: str, dtype: torch.dtype) -> int:
    heads, groups, dim = SHAPES[shape]
    query_sized, key_sized = (TRAFFIC | JOINT_TRAFFIC)[site]
    return (query_sized * heads + key_sized * groups) * dim * dtype.itemsize


def qkv_variants(shape: str, tokens: int, dtype: torch.dtype, device: str) -> tuple[dict[str, Call], int]:
    """The fused QKV path's split and rotation, both ways, and the bytes that they move."""
    heads, groups, dim = SHAPES[shape]
    length = min(tokens, 2048)
    mixed = torch.randn(length, tokens // length, heads + 2 * groups, dim, dtype=dtype, device=device)
    rotary = Rotary(torch.rand(length, dim // 2, device=device).repeat(1, 2))
    incoming = [torch.randn_like(x) for x in split_qkv(mixed.requires_grad_(), groups, rotary)[:3]]
    moved = 4 * mixed.nbytes

    def both_ways() -> None:
        torch.autograd.grad(split_qkv(mixed, groups, rotary)[:3], mixed, incoming)

    return {COPY: _copy(moved, device), OURS: both_ways}, moved


def _copy(moved: int, device: str) -> Call:
    """Return a call that moves `moved` bytes: it reads one half and writes the other."""
    source = torch.ones(moved // 8, device=device)
    return partial(torch.empty_like(source).copy_, source)


def variants(site: str, shape: str, tokens: int, dtype: torch.dtype, device: str) -> dict[str, Call]:
    heads, groups, dim = SHAPES[shape]

    def random(count: int) -> Tensor:
        return torch.randn(tokens, count, dim, dtype=dtype, device=device)

    plain: Callable[..., Tensor]
    if site == "residual":
        inputs = [random(heads).flatten(1).requires_grad_() for _ in range(2)]
        incoming, plain = random(heads).flatten(1), plain_residual

        def forward(edit: Callable[..., Tensor] | None) -> Tensor:
            return (
                edit(*inputs) if edit else edit_residual(inputs[0], inputs[1], REMOVAL, result_is_kept=True)
            )
    else:
        q, k, v = inputs = [random(count).requires_grad_() for count in (heads, groups, groups)]
        lse = torch.full((tokens, heads), 5.0, device=device)
        kernel = ReadyAttention(
            random(heads), lse, (random(heads), random(groups), random(groups)), dim**-0.5
        )
        incoming, plain, exclude_self = random(heads), plain_value, site.startswith("value-exclude-self")
        projection = Projection(joint=site in JOINT_TRAFFIC)

        def forward(edit: Callable[..., Tensor] | None) -> Tensor:
            if not edit:
                return edited_attention(q, k, v, kernel, projection, exclude_self)
            output, lse = Attend.apply(kernel, q, k, v)
            return edit(output, v, (q, k, lse, kernel.scale) if exclude_self else None)

    def both_ways(edit: Callable[..., Tensor] | None) -> Call:
        return lambda: torch.autograd.grad(forward(edit), inputs, incoming)

    calls = {COPY: _copy(tokens * bytes_per_token(site, shape, dtype), device), OURS: both_ways(None)}
    if site in JOINT_TRAFFIC:
        return calls
    torch.compiler.reset()
    return calls | {
        COMPILED: both_ways(torch.compile(plain, fullgraph=True, dynamic=False)),
        EAGER: both_ways(plain),
    }
