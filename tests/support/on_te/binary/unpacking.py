"""Packed sequences to a padded batch and back, for the attention that has no kernel for packed ones."""

from itertools import pairwise

from .memory import FLOATS, kernel, require, require_contiguous, require_dtype, require_offsets

__all__ = ["convert_bshd_to_thd", "convert_thd_to_bshd"]


@kernel
def convert_thd_to_bshd(packed, offsets, batch, longest):
    padded = packed.new_zeros(batch, longest, *packed.shape[1:])
    for row, start, end in _sequences(packed, offsets, padded.shape):
        padded[row, : end - start] = packed[start:end]
    return padded


@kernel
def convert_bshd_to_thd(padded, offsets, tokens):
    packed = padded.new_zeros(tokens, *padded.shape[2:])
    for row, start, end in _sequences(padded, offsets, padded.shape):
        packed[start:end] = padded[row, : end - start]
    return packed


def _sequences(source, offsets, padded_shape):
    require_dtype(FLOATS, source)
    require_contiguous(source)
    require_offsets(offsets)
    require(len(padded_shape) == 4 and len(offsets) > padded_shape[0], "each row needs its offsets")
    bounds = pairwise(offsets[: padded_shape[0] + 1].tolist())
    return [(row, start, end) for row, (start, end) in enumerate(bounds)]
