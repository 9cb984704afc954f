"""Solve a tiny problem on a backend and compare it with the dense reference, gradients included."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..geometry import reference
from ..geometry.attention import edited_attention
from ..geometry.edit import VALUE_EXCLUDE_SELF, VALUE_SITES, Edit
from ..geometry.functional import edit_residual
from ..geometry.projection import Projection
from ..geometry.torch_attention import torch_kernel
from .mixins import mixed
from .output_edit import TEValueEdit

TORCH, TRANSFORMER_ENGINE = "torch", "transformer_engine"

# Several times the dtype's rounding error. A lost log-sum-exp gradient or a skipped edit is above 0.1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 6e-3, torch.bfloat16: 3e-2}
LENGTH, GROUPS = 64, 2
FIRST_DOCUMENT = 24


@dataclass(frozen=True)
class Problem:
    backend: str
    device: torch.device
    dtype: torch.dtype
    head_dim: int = 64
    heads_per_group: int = 2
    window: int | None = None
    packed: bool = False
    """Two documents in one row, for which Transformer Engine lays out its statistics differently."""


def worst_error(problem: Problem, edit: Edit, site: str) -> float:
    """The largest relative error among the output and the gradients; NaN counts as infinite."""
    heads, dim = GROUPS * problem.heads_per_group, problem.head_dim
    batch = 1 if problem.packed else 2
    shapes: list[tuple[int, ...]]
    fast: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    if site in VALUE_SITES:
        shapes = [(LENGTH, batch, count, dim) for count in (heads, GROUPS, GROUPS)]
        fast, plain = partial(_attention, problem, edit), partial(_dense_attention, problem, edit)
    else:
        shapes = [(LENGTH, batch, heads * dim)] * 2 + [(heads * dim,)]
        fast, plain = partial(_residual, edit), partial(_dense_residual, edit)
    generator = torch.Generator().manual_seed(0)
    incoming, *inputs = (torch.randn(s, generator=generator).to(problem.dtype) for s in [shapes[0], *shapes])
    # Fused kernels advance the generator even without dropout.
    with torch.random.fork_rng([problem.device] if problem.device.type == "cuda" else []):
        results = _with_grads(fast, [x.to(problem.device) for x in inputs], incoming)
    expected = _with_grads(plain, [x.double() for x in inputs], incoming)
    errors = [
        (got.cpu() - wanted).norm() / wanted.norm().clamp_min(1.0)
        for got, wanted in zip(results, expected, strict=True)
    ]
    return float(torch.stack(errors).nan_to_num(float("inf")).max())


@torch.enable_grad()
def _with_grads(function: Callable[..., Tensor], inputs: list[Tensor], incoming: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, incoming.to(output))]


def _attention(problem: Problem, edit: Edit, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    projection, exclude_self = Projection.of(edit), edit.value_site == VALUE_EXCLUDE_SELF
    if problem.backend == TORCH:
        kernel = torch_kernel(query, key, problem.head_dim**-0.5, _mask(problem, query))
        return edited_attention(query, key, value, kernel, projection, exclude_self)
    from transformer_engine.pytorch import DotProductAttention

    attention = mixed(TEValueEdit, DotProductAttention)(
        query.size(2),
        problem.head_dim,
        num_gqa_groups=GROUPS,
        attn_mask_type="padding_causal" if problem.packed else "causal",
        qkv_format="thd" if problem.packed else "sbhd",
        window_size=(-1 if problem.window is None else problem.window, 0),
    )
    attention.start_editing(projection, exclude_self)
    if not problem.packed:
        return attention(query, key, value).view(query.shape)
    bounds = torch.tensor([0, FIRST_DOCUMENT, LENGTH], dtype=torch.int32, device=query.device)
    lengths = {
        "cu_seqlens_q": bounds,
        "cu_seqlens_kv": bounds,
        "max_seqlen_q": LENGTH,
        "max_seqlen_kv": LENGTH,
    }
    return attention(query.squeeze(1), key.squeeze(1), value.squeeze(1), **lengths).view(query.shape)


def _dense_attention(problem: Problem, edit: Edit, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    settings = edit.value_site, edit.parallel_scale, edit.perp_scale, edit.scope
    return reference.attention(query, key, value, problem.head_dim**-0.5, *settings, _mask(problem, query))


def _mask(problem: Problem, query: Tensor) -> Tensor | None:
    if problem.window is None and not problem.packed:
        return None
    position = torch.arange(LENGTH, device=query.device)
    distance, second = position[:, None] - position, (position >= FIRST_DOCUMENT) & problem.packed
    return (distance >= 0) & (distance <= (problem.window or LENGTH)) & (second[:, None] == second)


def _residual(edit: Edit, update: Tensor, stream: Tensor, bias: Tensor) -> Tensor:
    return edit_residual(*_correlated(update, stream), Projection.of(edit), bias)


def _dense_residual(edit: Edit, update: Tensor, stream: Tensor, bias: Tensor) -> Tensor:
    update, stream = _correlated(update, stream)
    return stream + reference.edit(update + bias, stream, edit.parallel_scale, edit.perp_scale)


def _correlated(update: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
    """Random vectors are nearly perpendicular, and would hide a missing edit."""
    return update + stream, stream
