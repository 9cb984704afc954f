"""Define `QKVPasses`, the two passes between the QKV projection and attention, and compute them in torch.

`mixed` is the projection's output, `[..., groups * (heads per group + 2), dim]`. Each group has its query
heads, then its key, then its value. The tokens are `[sequence, batch]`, or one dimension when packed.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .. import torch_passes
from ..projection import Loan, ValueGrads
from ..token_places import locate
from ..torch_passes import widen


class Rotary(NamedTuple):
    """Rotary positions that pair channel `i` with channel `i + rotated / 2`."""

    angles: Tensor
    """`[positions, rotated]`, contiguous, in fp32. Its two halves are equal, and only the first is read."""
    starts: Tensor | None = None
    """The bounds of a packed batch's whole sequences. Without them, row `i` of `angles` turns token `i`."""
    ranks: int = 1
    """The context-parallel ranks that share each packed sequence."""
    rank: int = 0


class Norm(NamedTuple):
    """RMSNorm of each query head and key head, before the rotation."""

    query_gain: Tensor
    key_gain: Tensor
    epsilon: float
    gain_offset: float = 0.0
    """1 where the stored gains are centred on zero."""


class Split(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    self_dots: Tensor | None
    """Each token's `q·k` with its own key, `[..., heads, 1]`, in fp32 or better."""
    before_norm: tuple[Tensor, ...]
    """Copies of the query and the key, if there is a norm. Views would keep all of `mixed` alive."""


class FactoredGrads(NamedTuple):
    """`ValueGrads` for removal per head, with the value's own gradient left as `c·dO + b·edited`."""

    output: Tensor
    kernel_output: Tensor
    loan: Loan
    c: Tensor
    b: Tensor


class OwnGrads(NamedTuple):
    """What an edit takes from a token's own q, k and v: the arguments of `Passes.add_own_grads`."""

    grads: ValueGrads | FactoredGrads
    query: Tensor | None
    key: Tensor | None
    scale: float


class QKVPasses(Protocol):
    def split(self, mixed: Tensor, groups: int, rotary: Rotary, norm: Norm | None, with_dots: bool) -> Split:
        """Contiguous q, k and v, with q and k normalised and rotated."""

    def join(
        self,
        totals: tuple[Tensor, Tensor, Tensor],
        own: OwnGrads | None,
        rotary: Rotary,
        norm: Norm | None,
        before_norm: tuple[Tensor, ...],
    ) -> tuple[Tensor, Tensor | None]:
        """The gradient of `mixed`, from attention's `(dq, dk, dv)` and the edit's. Then that of the gains.

        The gains' is `[2, dim]`, in fp32 or better. This also ends the edit's loan, if there is one.
        """


def split(mixed: Tensor, groups: int, rotary: Rotary, norm: Norm | None, with_dots: bool) -> Split:
    by_group = mixed.unflatten(-2, (groups, -1))
    parts = by_group[..., :-2, :], by_group[..., -2:-1, :], by_group[..., -1:, :]
    query, key, value = (x.clone(memory_format=torch.contiguous_format).flatten(-3, -2) for x in parts)
    turned, angles = [widen(query), widen(key)], _angles(rotary, mixed)
    if norm is not None:
        turned = [x * _inverse_rms(x, norm) * gain for x, gain in zip(turned, _gains(norm), strict=True)]
    q, k = (_turn(x, angles).to(mixed.dtype) for x in turned)
    dots = None
    if with_dots:
        dots = (widen(q).unflatten(-2, (groups, -1)) * widen(k).unsqueeze(-2)).sum(-1).flatten(-2)[..., None]
    return Split(q, k, value, dots, () if norm is None else (query, key))


def join(
    totals: tuple[Tensor, Tensor, Tensor],
    own: OwnGrads | None,
    rotary: Rotary,
    norm: Norm | None,
    before_norm: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor | None]:
    dtype, groups, angles = totals[0].dtype, totals[1].size(-2), _angles(rotary, totals[0])
    d_query, d_key, d_value = (widen(x).clone() for x in totals)
    if own is not None:
        assert isinstance(own.grads, ValueGrads)  # only the Triton passes factor them
        torch_passes.add_own_grads((d_query, d_key, d_value), own.grads, own.query, own.key, own.scale)
    grads, d_gains = [_turn(d_query, -angles), _turn(d_key, -angles)], []
    if norm is not None:
        for index, (x, gain) in enumerate(zip(map(widen, before_norm), _gains(norm), strict=True)):
            factor = _inverse_rms(x, norm)
            unit, d_unit = x * factor, grads[index] * gain
            d_gains.append((grads[index] * unit).flatten(0, -2).sum(0))
            grads[index] = factor * (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True))
    d_mixed = torch.cat([x.to(dtype).unflatten(-2, (groups, -1)) for x in (*grads, d_value)], -2)
    return d_mixed.flatten(-3, -2), torch.stack(d_gains) if d_gains else None


def _angles(rotary: Rotary, x: Tensor) -> Tensor:
    """The angle of each pair of channels, to broadcast against `x`."""
    position = torch.arange(len(x), device=x.device)
    if rotary.starts is not None:
        places = locate(rotary.starts, len(x), rotary.ranks, rotary.rank)
        position = places.position.clamp(0, len(rotary.angles) - 1)
    angles = rotary.angles[position, : rotary.angles.size(1) // 2].to(
        torch.promote_types(x.dtype, torch.float32)
    )
    return angles.view(len(x), *[1] * (x.dim() - 2), -1)


def _turn(x: Tensor, angles: Tensor) -> Tensor:
    pairs, cos, sin = angles.size(-1), angles.cos(), angles.sin()
    low, high, rest = x.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def _inverse_rms(x: Tensor, norm: Norm) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()


def _gains(norm: Norm) -> list[Tensor]:
    return [widen(gain) + norm.gain_offset for gain in (norm.query_gain, norm.key_gain)]
