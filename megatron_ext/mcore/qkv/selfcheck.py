"""Solve a tiny problem on a fused QKV path and on Megatron's plain one, and compare, gradients included."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as megatron_te
from megatron.core.transformer import attention as megatron_attention
from torch import Tensor

from ...geometry.edit import VALUE_EXCLUDE_SELF, Edit
from ...geometry.qkv.fused import split_qkv
from ...geometry.qkv.passes import Norm, Rotary
from ..selfcheck import Problem, attention, largest_error, own_tokens
from .paths import FUSED, PLAIN

EPSILON = 1e-5


@dataclass(frozen=True)
class Preparation:
    """What a model does to q and k before attention."""

    rotated: int
    has_norm: bool = False
    zero_centered_gain: bool = False


def distance_from_plain(problem: Problem, preparation: Preparation, edit: Edit, path: str) -> float:
    """The largest relative difference among this rank's output and gradients, with the edit's value site."""
    generator, mine = torch.Generator().manual_seed(0), own_tokens(problem)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(problem.device, problem.dtype)

    tokens, heads = (problem.length, 1 if problem.packed else 2), problem.groups * problem.heads_per_group
    mixed = random(*tokens, heads + 2 * problem.groups, problem.head_dim)[mine].requires_grad_()
    incoming = random(*tokens, heads, problem.head_dim)[mine]
    # Unlike a model's, these angles turn every pair of channels far, so that a wrong position shows.
    angles = 3 * random(problem.length, 1, 1, preparation.rotated // 2).float().repeat(1, 1, 1, 2)
    angles = angles if problem.packed else angles[mine]
    norms = [_norm(preparation, random(problem.head_dim)) for _ in range(2 * preparation.has_norm)]

    def solve(path: str) -> list[Tensor]:
        prepare = _fused if path == FUSED else _plain if path == PLAIN else _megatron_fused
        query, key, value, link = prepare(problem, edit, mixed, angles, norms)
        output = attention(problem, edit, edit.value_site, query, key, value, link=link)
        return [output.detach(), *torch.autograd.grad(output, [mixed, *(x.weight for x in norms)], incoming)]

    with (
        torch.enable_grad(),
        torch.random.fork_rng([problem.device] if problem.device.type == "cuda" else []),
    ):
        return largest_error(solve(path), solve(PLAIN))


def _norm(preparation: Preparation, noise: Tensor) -> Any:
    import transformer_engine.pytorch as te

    options = {"zero_centered_gamma": preparation.zero_centered_gain, "dtype": noise.dtype}
    norm = te.RMSNorm(len(noise), EPSILON, device=noise.device, **options)
    norm.weight.data += noise / 4
    return norm


def _rotary(problem: Problem, angles: Tensor) -> Rotary:
    if not problem.packed:
        return Rotary(angles[:, 0, 0])
    starts = torch.tensor(problem.bounds, dtype=torch.int32, device=angles.device)
    place = (problem.context.group.size(), problem.context.group.rank()) if problem.context else ()
    return Rotary(angles[:, 0, 0], starts, *place)


def _plain(problem: Problem, edit: Edit, mixed: Tensor, angles: Tensor, norms: list[Any]) -> tuple[Any, ...]:
    parts = mixed.unflatten(2, (problem.groups, -1)).split([problem.heads_per_group, 1, 1], 3)
    query, key, value = (x.flatten(2, 3) for x in parts)
    if norms:
        query, key = norms[0](query), norms[1](key)
    _, starts, ranks, rank = _rotary(problem, angles)

    def turn(x: Tensor) -> Tensor:
        if starts is None:
            return megatron_te.fused_apply_rotary_pos_emb(x, angles)
        return megatron_te.fused_apply_rotary_pos_emb_thd(x[:, 0], starts, angles, ranks, rank)[:, None]

    return turn(query), turn(key), value, None


def _fused(problem: Problem, edit: Edit, mixed: Tensor, angles: Tensor, norms: list[Any]) -> tuple[Any, ...]:
    norm = None
    if norms:
        norm = Norm(norms[0].weight, norms[1].weight, EPSILON, float(norms[0].zero_centered_gamma))
    rows, excludes_self = mixed[:, 0] if problem.packed else mixed, edit.value_site == VALUE_EXCLUDE_SELF
    *qkv, link = split_qkv(rows, problem.groups, _rotary(problem, angles), norm, excludes_self)
    return *(x[:, None] if problem.packed else x for x in qkv), link


def _megatron_fused(
    problem: Problem, edit: Edit, mixed: Tensor, angles: Tensor, norms: list[Any]
) -> tuple[Any, ...]:
    inputs, dim = (mixed.view(*mixed.shape[:2], problem.groups, -1), angles, angles), problem.head_dim
    if not norms:
        sizes = [problem.heads_per_group * dim, dim, dim]
        return *megatron_attention.apply_fused_qkv_rotary_pos_emb(*inputs, sizes), None
    settings = problem.heads_per_group, EPSILON, norms[0].zero_centered_gamma
    return *megatron_attention.fused_qkv_qknorm_rope(*inputs, *(x.weight for x in norms), *settings), None
