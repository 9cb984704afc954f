"""Divide strided `[..., heads, dim]` tensors among a kernel's programs.

A program works on a tile of `[tokens, groups, dim]`. It holds the groups' keys and values in registers, and
visits the query heads of each group in turn.
"""

# Triton gives the annotations of a kernel a meaning of its own.
# mypy: allow-untyped-defs

import math
from functools import cache
from typing import Any, NamedTuple, TypeGuard

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch_cache
from .launch_cache import KnownLaunch

MAX_WARPS = 16


class Program(NamedTuple):
    """How much of the GPU a kernel's program takes. The sizes here were the fastest on an H100."""

    elements_per_warp: int = 512
    min_warps: int = 4
    registers: int = 255
    """For each thread. Given no limit, ptxas aims at a low one of its own, and may spill to meet it."""
    whole_tokens: bool = False
    """Its tile holds every group, so that it can sum over them."""


USUAL = Program()
SMALL = Program(256, 2, 80)
"""For long chains of sums. Memory stays busy only if many programs fit on an SM."""
LARGE = Program(1024)
"""For a sum over the tile's rows, whose cost is then shared by more of them."""
WIDE = Program(1024, 4, 128)
"""For a row or a token that overfills four warps of another size. Two tiles of 8,192 then fit on an SM."""


class View(NamedTuple):
    """A tensor as a kernel sees it. The two token dimensions need not merge into one."""

    data: Tensor
    outer_stride: int
    inner_stride: int
    head_stride: int
    column_stride: int
    heads: tl.constexpr
    width: tl.constexpr
    block: tl.constexpr
    unit: tl.constexpr
    """Of the three row strides, in elements. It proves to Triton that rows are aligned for vector loads:
    by itself it notices only multiples of 16, and so would read heads of 72 element by element."""


class Tiling(NamedTuple):
    tokens: int
    inner_tokens: int
    token_block: tl.constexpr
    group_block: tl.constexpr
    programs_per_token: tl.constexpr
    per_group: tl.constexpr

    @property
    def programs(self) -> int:
        return -(-self.tokens // self.token_block.value) * self.programs_per_token.value


def launch(kernel: Any, heads: Tensor, groups: Tensor, program: Program, *arguments: object) -> None:
    """Run `kernel(tiling, *arguments)` over the tokens of `heads`, which has a row for each query head.

    An argument of one dimension is a table that all tokens share: it must be contiguous, and the kernel gets
    a plain pointer.
    """
    if heads.dim() > 4:  # before the key is made, since a copy has its own strides and address
        token_shape = heads.shape[:-2]
        arguments = tuple(_merge_tokens(x, token_shape) if _has_tokens(x) else x for x in arguments)
        heads = _merge_tokens(heads, token_shape)
    work = kernel, heads.get_device(), heads.shape, groups.size(-2), program
    key = (*work, *launch_cache.describe(arguments))
    with torch.cuda.device_of(heads):  # Triton launches on the current device, wherever the tensors are
        if known := launch_cache.known.get(key):
            known.repeat(arguments)
        elif first := launch_through_triton(kernel, heads, groups, program, *arguments):
            launch_cache.remember(key, first)


def launch_through_triton(
    kernel: Any, heads: Tensor, groups: Tensor, program: Program, *arguments: object
) -> KnownLaunch | None:
    """Plan the tiles and launch in Triton's ordinary way. Return how to repeat that, unless interpreted."""
    views = [_view(x, heads.shape[:-2]) if _has_tokens(x) else x for x in arguments]
    block = max(view.block.value for view in views if isinstance(view, View))
    tiling = plan(heads, groups, block, program)
    elements = tiling.token_block.value * tiling.group_block.value * block
    if elements > WIDE.min_warps * program.elements_per_warp:
        program = WIDE
    warps = min(MAX_WARPS, max(program.min_warps, elements // program.elements_per_warp))
    grid = tiling.programs, 1, 1
    compiled = kernel[grid](tiling, *views, num_warps=warps, maxnreg=program.registers, enable_fp_fusion=True)
    if compiled is None:
        return None
    return KnownLaunch(compiled[grid], tiling, [x[1:] if isinstance(x, View) else None for x in views])


def plan(heads: Tensor, groups: Tensor, width: int, program: Program) -> Tiling:
    """The tiles of a launch whose longest rows have `width` elements."""
    token_shape, group_count = heads.shape[:-2], groups.size(-2)
    rows = max(1, program.min_warps * program.elements_per_warp // _power_of_two(width))
    # Otherwise the largest power of two that divides the groups, so that no row of a tile is idle.
    group_block = _power_of_two(group_count) if program.whole_tokens else math.gcd(group_count, rows)
    token_block = max(1, rows // group_block)
    programs_per_token = -(-group_count // group_block)
    return Tiling(
        token_shape.numel(),
        token_shape[-1] if len(token_shape) > 1 else 1,
        *_constants(token_block, group_block, programs_per_token, heads.size(-2) // group_count),
    )


def _has_tokens(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.dim() > 1


def _check_tokens(x: Tensor, token_shape: torch.Size) -> None:
    if x.shape[:-2] != token_shape:  # a kernel would read past the end
        raise ValueError(f"Expected {tuple(token_shape)} tokens, got a tensor of shape {tuple(x.shape)}.")


def _merge_tokens(x: Tensor, token_shape: torch.Size) -> Tensor:
    """Leave two token dimensions, which is all that a `View` has. This copies if the strides do not merge."""
    _check_tokens(x, token_shape)
    return x.flatten(0, -4)


def _view(x: Tensor, token_shape: torch.Size) -> View:
    _check_tokens(x, token_shape)
    *token_strides, head_stride, column_stride = x.stride()
    outer_stride, inner_stride = (*token_strides, 0, 0)[:2]
    heads, width = x.shape[-2:]
    unit = math.gcd(8, width, outer_stride, inner_stride, head_stride)
    constants = _constants(heads, width, _power_of_two(width), unit)
    return View(x, outer_stride // unit, inner_stride // unit, head_stride // unit, column_stride, *constants)


@cache
def _constants(*sizes: int) -> tuple[tl.constexpr, ...]:
    return tuple(map(tl.constexpr, sizes))


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def locate(tiling):
    """This program's tokens, as `load` and `store` take them, and its groups."""
    program = tl.program_id(0)
    token = program // tiling.programs_per_token * tiling.token_block + tl.arange(0, tiling.token_block)
    group = program % tiling.programs_per_token * tiling.group_block + tl.arange(0, tiling.group_block)
    token = token[:, None, None]
    outer, inner = token // tiling.inner_tokens, token % tiling.inner_tokens
    return (outer.to(tl.int64), inner.to(tl.int64), token < tiling.tokens), group[None, :, None]


@triton.jit
def load(view, tokens, head, where=None, columns=None):
    """Rows in fp32. Whatever is past the tensor's edge reads as zero, and so does a tensor that is None.

    `where` is a boolean that broadcasts against the rows. Where it is false, nothing is read.
    With `columns`, only those are read, and `where` must be false for any that is past the row's end.
    """
    if view is None:
        rows = 0.0
    else:
        pointers, inside = _address(view, tokens, head, where, columns)
        rows = tl.load(pointers, inside, other=0.0).to(tl.float32)
    return rows


@triton.jit
def store(view, tokens, head, rows, where=None, columns=None):
    """Write rows in the tensor's dtype. Where `where` is false, the tensor keeps what it held."""
    if view is not None:
        pointers, inside = _address(view, tokens, head, where, columns)
        tl.store(pointers, rows.to(view.data.dtype.element_ty), inside)


@triton.jit
def dot(a, b):
    return tl.sum(a * b, 2, keep_dims=True)


@triton.jit
def _address(view, tokens, head, where, columns):
    outer, inner, exists = tokens
    row = outer * view.outer_stride + inner * view.inner_stride + tl.cast(head, tl.int64) * view.head_stride
    inside = exists & (head < view.heads)
    if columns is None:
        column = tl.arange(0, view.block)[None, None, :]
        inside = inside & (column < view.width)
    else:
        column = columns
    if where is not None:
        inside = inside & where
    return view.data + (row * view.unit + column.to(tl.int64) * view.column_stride), inside
