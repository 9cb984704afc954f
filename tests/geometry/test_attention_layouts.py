"""Masks and strides that torch's fused kernels would misread if they were handed on as they are."""

import pytest
import torch

from megatron_ext.geometry.projection import Projection
from megatron_ext.geometry.torch_attention import _to_aten
from tests.support.kernel_checks import EXCLUDE_SELF, attend
from tests.support.numerics import assert_matches, dense, random_qkv


def test_a_mask_of_keys_that_broadcasts_over_the_queries():
    visible = (torch.arange(7) != 2)[None]
    fast, plain = (
        attend(EXCLUDE_SELF, Projection(), visible, passes=None),
        dense(EXCLUDE_SELF, visible=visible),
    )
    assert_matches(fast, plain, random_qkv(7), torch.float64)


@pytest.mark.parametrize(
    ("view", "copied"),
    [
        (lambda x: x[..., 16:32], False),
        (lambda x: x[..., 4:20], True),
        (lambda x: x.flatten()[: 5 * 2 * 3 * 20].view(5, 2, 3, 20)[..., :16], True),
        (lambda x: x[:, :, :1].expand(5, 2, 3, 48), True),
    ],
    ids=["aligned", "misaligned start", "misaligned rows", "broadcast"],
)
def test_only_aligned_rows_reach_a_cuda_kernel(view, copied):
    x = view(torch.empty(5, 2, 3, 48, device="meta"))
    (given,) = _to_aten(x)
    assert given.permute(2, 0, 1, 3).is_contiguous() == copied
