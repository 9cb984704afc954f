"""Solve a tiny problem on a backend and compare it with the dense reference, gradients included."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..geometry import reference
from ..geometry.attention import edited_attention
from ..geometry.edit import NONE, VALUE_EXCLUDE_SELF, VALUE_SITES, Edit
from ..geometry.functional import edit_residual
from ..geometry.projection import Projection
from ..geometry.qkv.fused import Link
from ..geometry.torch_attention import torch_kernel
from ..precision import true_fp32
from .mixins import mixed
from .te.value_edit import TEValueEdit

TORCH, TRANSFORMER_ENGINE = "torch", "transformer_engine"

# Several times the dtype's rounding error. A lost log-sum-exp gradient or a skipped edit is above 0.1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 6e-3, torch.bfloat16: 3e-2}
LENGTH, GROUPS = 64, 2
SINK_LOGIT = 3.0
"""About the log-sum-exp of a row, so that a sink takes about half of its weight."""


@dataclass(frozen=True)
class ContextParallel:
    """The ranks that share each sequence. All of them must solve the problem together."""

    group: dist.ProcessGroup
    comm_type: str = "p2p"
    levels: tuple[dist.ProcessGroup, ...] = ()
    """For a2a+p2p: the ranks that trade heads, and the ring."""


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
    value_dim: int | None = None
    """Where it differs from `head_dim`, as in latent attention."""
    context: ContextParallel | None = None
    softmax_type: str = "vanilla"

    @property
    def length(self) -> int:
        step = 16 * (self.context.group.size() if self.context else 1)
        return math.ceil(LENGTH / step) * step

    @property
    def bounds(self) -> list[int]:
        return [0, self.length * 3 // 8, self.length] if self.packed else [0, self.length]

    @property
    def groups(self) -> int:
        """The number of key-value heads: at least one for each rank that they are split across."""
        if self.context is None or "a2a" not in self.context.comm_type:
            return GROUPS
        return (self.context.levels or (self.context.group,))[0].size()


def tolerance(problem: Problem) -> float:
    """Return the allowed error.

    In fp32, Transformer Engine multiplies in TF32, which has fp16's precision.
    """
    in_tf32 = problem.backend == TRANSFORMER_ENGINE and problem.dtype == torch.float32
    return TOLERANCE[torch.float16 if in_tf32 else problem.dtype]


@true_fp32()
def worst_error(problem: Problem, edit: Edit, site: str) -> float:
    """The largest relative error among this rank's output and gradients; NaN counts as infinite.

    The site `none` stands for attention without an edit.
    """
    heads, length = problem.groups * problem.heads_per_group, problem.length
    batch = 1 if problem.packed else 2
    dim, value_dim = problem.head_dim, problem.value_dim or problem.head_dim
    shapes: list[tuple[int, ...]]
    fast: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    if site == NONE or site in VALUE_SITES:
        sizes = (heads, value_dim), (heads, dim), (problem.groups, dim), (problem.groups, value_dim)
        shapes, mine = [(length, batch, *size) for size in sizes], own_tokens(problem)
        settings = problem, edit, None if site == NONE else site
        fast, plain = partial(attention, *settings), partial(_dense_attention, *settings)
    else:
        shapes, mine = [(length, batch, heads * dim)] * 3 + [(heads * dim,)], slice(None)
        fast, plain = partial(_residual, edit), partial(_dense_residual, edit)
    generator = torch.Generator().manual_seed(0)
    incoming, *inputs = (torch.randn(shape, generator=generator).to(problem.dtype) for shape in shapes)
    has_sinks = problem.softmax_type == "learnable" and (site == NONE or site in VALUE_SITES)
    sinks = [(SINK_LOGIT + torch.randn(heads, generator=generator)).to(problem.dtype)] * has_sinks
    # Fused kernels advance the generator even without dropout.
    with torch.random.fork_rng([problem.device] if problem.device.type == "cuda" else []):
        given = [x.to(problem.device) for x in (*(x[mine] for x in inputs), *sinks)]
        results = _with_grads(fast, given, incoming[mine])
    expected = _with_grads(plain, [x.double() for x in (*inputs, *sinks)], incoming)
    if has_sinks:
        if problem.context:  # as Megatron sums the gradient of every weight
            dist.all_reduce(results[-1], group=problem.context.group)
        # A sink's gradient sums over all tokens. The sum may cancel by chance, but rounding errors do not.
        results[-1], expected[-1] = (x[-1] / math.sqrt(length * batch) for x in (results, expected))
    return largest_error(results, [x[mine] for x in expected[:4]] + expected[4:])


def largest_error(results: list[Tensor], expected: list[Tensor]) -> float:
    pairs = (
        (got.cpu().double(), wanted.cpu().double()) for got, wanted in zip(results, expected, strict=True)
    )
    errors = [(got - wanted).norm() / wanted.norm().clamp_min(1.0) for got, wanted in pairs]
    return float(torch.stack(errors).nan_to_num(float("inf")).max())


def own_tokens(problem: Problem) -> Tensor | slice:
    """Return the indices of this rank's tokens. This avoids `token_places`, because it checks that module."""
    if problem.context is None:
        return slice(None)
    ranks, rank = problem.context.group.size(), problem.context.group.rank()
    tokens = torch.arange(problem.length)
    documents = tokens.tensor_split(problem.bounds[1:-1])
    return torch.cat([x.chunk(2 * ranks)[index] for x in documents for index in (rank, -1 - rank)])


@torch.enable_grad()
def _with_grads(function: Callable[..., Tensor], inputs: list[Tensor], incoming: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, incoming.to(output))]


def attention(
    problem: Problem,
    edit: Edit,
    site: str | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
    link: Link | None = None,
) -> Tensor:
    """The problem's attention on its backend, edited at `site`. Sinks that are not given are 0."""
    sinks = _sinks(problem, query, sinks)
    projection, exclude_self = Projection.of(edit) if site else None, site == VALUE_EXCLUDE_SELF
    if problem.backend == TORCH:
        kernel = torch_kernel(query, key, problem.head_dim**-0.5, _mask(problem, query))
        return edited_attention(query, key, value, kernel, projection, exclude_self, sinks=sinks)
    core, shape = _te_attention(problem), (*query.shape[:-1], value.size(-1))
    del core.softmax_offset  # which may be a parameter, and then takes no other tensor
    core.softmax_offset = sinks
    if projection:
        core.start_editing(projection, exclude_self)
    if not problem.packed:
        return core(query, key, value, link=link).view(shape)
    bounds = torch.tensor(problem.bounds, dtype=torch.int32, device=query.device)
    lengths: dict[str, Any] = {}
    for side in ("q", "kv"):
        lengths |= {f"cu_seqlens_{side}": bounds, f"max_seqlen_{side}": problem.length}
        lengths |= {f"cu_seqlens_{side}_padded": bounds} if problem.context else {}
    return core(query.squeeze(1), key.squeeze(1), value.squeeze(1), link=link, **lengths).view(shape)


def _sinks(problem: Problem, query: Tensor, given: Tensor | None) -> Tensor | None:
    return query.new_zeros(query.size(2)) if given is None and problem.softmax_type != "vanilla" else given


def _te_attention(problem: Problem) -> Any:
    import transformer_engine.pytorch as te

    core = mixed(TEValueEdit, te.DotProductAttention)(
        problem.groups * problem.heads_per_group,
        (problem.head_dim, problem.value_dim or problem.head_dim),
        num_gqa_groups=problem.groups,
        attn_mask_type="padding_causal" if problem.packed else "causal",
        qkv_format="thd" if problem.packed else "sbhd",
        window_size=(-1 if problem.window is None else problem.window, 0),
        softmax_type=problem.softmax_type,
    )
    if context := problem.context:
        core.set_context_parallel_group(
            list(context.levels) or context.group,
            dist.get_process_group_ranks(context.group),
            torch.cuda.Stream(),
            context.comm_type,
        )
    return core


def _dense_attention(
    problem: Problem,
    edit: Edit,
    site: str | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    settings = site, edit.parallel_scale, edit.perp_scale, edit.scope, _mask(problem, query)
    return reference.attention(
        query, key, value, problem.head_dim**-0.5, *settings, _sinks(problem, query, sinks)
    )


def _mask(problem: Problem, query: Tensor) -> Tensor | None:
    if problem.window is None and not problem.packed:
        return None
    position = torch.arange(problem.length, device=query.device)
    distance, second = position[:, None] - position, position >= problem.bounds[1]
    return (distance >= 0) & (distance <= (problem.window or problem.length)) & (second[:, None] == second)


def _residual(edit: Edit, update: Tensor, stream: Tensor, bias: Tensor) -> Tensor:
    return edit_residual(*_correlated(update, stream), Projection.of(edit), bias, result_is_kept=True)


def _dense_residual(edit: Edit, update: Tensor, stream: Tensor, bias: Tensor) -> Tensor:
    update, stream = _correlated(update, stream)
    return stream + reference.edit(update + bias, stream, edit.parallel_scale, edit.perp_scale)


def _correlated(update: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
    """Random vectors are nearly perpendicular, and would hide a missing edit."""
    return update + stream, stream
