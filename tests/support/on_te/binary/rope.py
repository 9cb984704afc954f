"""Rotary position embeddings. The kernels for one tensor do follow its strides."""

import torch

from .enums import word
from .memory import (
    FLOATS,
    fresh,
    kernel,
    require,
    require_contiguous,
    require_dtype,
    require_offsets,
    uninitialised,
)
from .packed_cp import positions_of_rank

__all__ = ["fused_qkv_rope_backward", "fused_qkv_rope_forward", "fused_rope_backward", "fused_rope_forward"]


@kernel
def fused_rope_forward(x, angles, start_positions, qkv_format, interleaved, offsets, cp_size, cp_rank):
    require(start_positions is None, "start positions are for inference, which the stand-in lacks")
    return _rotate(x, angles, word(qkv_format), interleaved, offsets, cp_size, cp_rank, backward=False)


@kernel
def fused_rope_backward(x, angles, start_positions, qkv_format, interleaved, offsets, cp_size, cp_rank):
    return _rotate(x, angles, word(qkv_format), interleaved, offsets, cp_size, cp_rank, backward=True)


@kernel
def fused_qkv_rope_forward(
    qkv, q_angles, k_angles, start_positions, sizes, qkv_format, interleaved, cp_size, cp_rank
):
    """Unlike the others, these two kernels ignore strides."""
    settings = interleaved, cp_size, cp_rank
    require(start_positions is None, "start positions are for inference, which the stand-in lacks")
    require_contiguous(qkv)
    q, k, v = (x.reshape(*qkv.shape[:2], -1, sizes[2]) for x in qkv.split(sizes, -1))
    return (*_rotate_both(q, k, q_angles, k_angles, qkv_format, *settings, False), fresh(v, v.dtype))


@kernel
def fused_qkv_rope_backward(
    d_q, d_k, d_v, q_angles, k_angles, sizes, qkv_format, interleaved, cp_size, cp_rank
):
    settings = interleaved, cp_size, cp_rank
    require_contiguous(d_q, d_k, d_v)
    parts = *_rotate_both(d_q, d_k, q_angles, k_angles, qkv_format, *settings, True), d_v
    return torch.cat([x.view(*d_v.shape[:3], -1) for x in parts], -1)


def _rotate_both(q, k, q_angles, k_angles, qkv_format, interleaved, cp_size, cp_rank, backward):
    settings = word(qkv_format), interleaved, None, cp_size, cp_rank, backward
    return _rotate(q, q_angles, *settings), _rotate(k, k_angles, *settings)


def _rotate(x, angles, axes, interleaved, offsets, cp_size, cp_rank, backward):
    require_dtype(FLOATS, x)
    require_dtype([torch.float32], angles)
    require_contiguous(angles)
    require(angles.dim() == 4 and angles.shape[1:3] == (1, 1), "angles must be [positions, 1, 1, channels]")
    require(x.dim() == len(axes) and x.size(-1) >= angles.size(-1), f"{x.shape} does not fit {axes}")
    if axes == "thd":
        require_offsets(offsets)
        lengths = offsets.diff().tolist()
    else:
        lengths = [x.size(axes.index("s")) * cp_size]
    require(max(lengths) <= len(angles), f"{len(angles)} angles for {max(lengths)} positions")
    angles = angles[torch.cat([positions_of_rank(length, cp_size, cp_rank) for length in lengths]), 0]

    output = uninitialised(x.shape, x.dtype)
    source, target = x, output.data
    if axes == "thd":  # rows after the last sequence are not written
        require(len(angles) <= len(x), f"the offsets name {len(angles)} tokens, of {len(x)}")
        source, target = source[: len(angles)], target[: len(angles)]
    elif axes == "sbhd":
        angles = angles[:, None]
    width = angles.size(-1)
    head = source[..., :width].float()
    if backward:
        turned = head * angles.cos() - _partners(head * angles.sin(), interleaved)
    else:
        turned = head * angles.cos() + _partners(head, interleaved) * angles.sin()
    target[..., :width], target[..., width:] = turned, source[..., width:]
    return output


def _partners(x, interleaved):
    """Each pair of channels (a, b) becomes (-b, a)."""
    pair_axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    return torch.stack([-b, a], pair_axis).flatten(-2)
