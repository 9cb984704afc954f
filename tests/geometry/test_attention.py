"""Fused attention with a value edit, against the dense fp64 reference, gradients included."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.geometry.attention import edited_attention
from megatron_ext.geometry.functional import edit_value
from megatron_ext.geometry.projection import Projection
from megatron_ext.geometry.torch_attention import CudaEfficient, CudaFlash, causal_mask, torch_kernel
from tests.support.numerics import (
    SCALE,
    TOLERANCE,
    assert_matches,
    dense,
    random_qkv,
    random_sinks,
    with_grads,
    worst_relative_error,
)

SITES = ["value-full", "value-exclude-self"]
SCOPES = ["head", "joint"]
SCALES = [(0, 1), (1, 1), (0, 0), (0.5, 0), (0, 1e-4), (-1, 2), (3, 0.7)]


def fused(site, scales=(0, 1), scope="head", visible=None):
    projection = Projection(*scales, joint=scope == "joint") if site else None

    def attend(q, k, v, sinks=None):
        kernel = torch_kernel(q, k, SCALE, visible)
        return edited_attention(q, k, v, kernel, projection, site == "value-exclude-self", sinks=sinks)

    return attend


def check(inputs, dtype, *settings, **named):
    assert_matches(fused(*settings, **named), dense(*settings, **named), inputs, dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("groups", [6, 2, 1], ids=["multi-head", "grouped", "multi-query"])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("site", SITES)
def test_matches_the_reference(site, scope, groups, dtype):
    for scales in SCALES:
        check(random_qkv(37, heads=6, groups=groups), dtype, site, scales, scope)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("site", SITES)
def test_sixteen_bits_stay_near_their_rounding_error(site, scope, dtype):
    for scales in SCALES:
        check(random_qkv(37, dim=32), dtype, site, scales, scope)


@pytest.mark.parametrize("site", [None, *SITES])
def test_sinks_and_their_gradient(site):
    inputs, window = [*random_qkv(37), random_sinks()], causal_mask(37, 37, "cpu", 5)
    for scales in SCALES:
        check(inputs, torch.float64, site, scales)
        check(inputs, torch.float32, site, scales, "joint", window)
    assert worst_relative_error(fused(site), dense(site), inputs, torch.bfloat16) < 3e-2
    check([*inputs[:3], torch.tensor([-200.0, 200, 0, 30])], torch.float32, site)


@pytest.mark.parametrize("dim", [8, 128])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("site", SITES)
def test_fp16_with_values_in_the_hundreds(site, scope, dim):
    q, k, v = random_qkv(37, dim=dim)
    inputs = q * (8 / dim) ** 0.5, k, 500 * v
    for scales in SCALES:
        if scales == (0, 0) and site == "value-full":
            continue  # all zeros
        settings = site, scales, scope
        assert worst_relative_error(fused(*settings), dense(*settings), inputs, torch.float16) < 1e-2, scales


@given(
    st.integers(1, 70),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(2, 20),
    st.sampled_from([None, *SITES]),
    st.tuples(st.floats(-2, 3), st.floats(-2, 2)),
    st.sampled_from(SCOPES),
)
def test_any_shape_and_scales(length, groups, per_group, dim, site, scales, scope):
    check(random_qkv(length, groups * per_group, groups, dim), torch.float64, site, scales, scope)


@pytest.mark.parametrize("site", SITES)
def test_a_sequence_longer_than_the_kernels_blocks(site):
    check(random_qkv(1031, heads=2, groups=1, batch=1), torch.float64, site)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("site", SITES)
def test_zero_and_vanishing_values_and_repeated_tokens(site, scope, dtype):
    for scales in SCALES:
        q, k, v = random_qkv(13)
        v[[0, 5]] = 0
        for x in (q, k, v):
            x[7:11] = x[7]
        check((q, k, v), dtype, site, scales, scope)
        v[3] *= 1e-8  # below the clamp on v·v
        check((q, k, v), dtype, site, scales, scope)
        check([x[1:2].repeat(9, 1, 1, 1) for x in (q, k, v)], dtype, site, scales, scope)


@pytest.mark.parametrize("size", [0, 1e-25, 1e20])
def test_gradients_scale_with_the_incoming_gradient(size):
    inputs = [x.float() for x in random_qkv(9)]
    attend = fused("value-exclude-self")
    _, *unit = with_grads(attend, inputs)
    _, *scaled = with_grads(lambda *qkv: attend(*qkv) * size, inputs)
    for got, expected in zip(scaled, unit, strict=True):
        torch.testing.assert_close(got, expected * size, rtol=0, atol=1e-5 * size)


@pytest.mark.parametrize("site", [None, *SITES])
def test_masks_and_unequal_head_sizes(site):
    q, k, v = random_qkv(21)
    check((q, k, v), torch.float64, site, visible=causal_mask(21, 21, q.device, window=3))
    check((q, k, v[..., :5]), torch.float64, site)
    check((q[..., :5], k[..., :5], v), torch.float64, site)


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("site", SITES)
def test_cached_keys_give_the_last_rows(site, queries):
    assert_matches(
        lambda q, k, v: fused(site)(q[-queries:], k, v),
        lambda q, k, v: dense(site)(q, k, v)[-queries:],
        random_qkv(11),
        torch.float64,
    )


def test_padding_that_sees_nothing_stays_finite():
    visible = causal_mask(9, 9, torch.device("cpu"))
    visible[:, :3] = False
    inputs = [30 * x.float() for x in random_qkv(9)]
    results = with_grads(fused("value-exclude-self", visible=visible), inputs)
    assert all(x.isfinite().all() for x in results)
    assert not results[0][:3].any()


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("site", SITES)
def test_no_output_depends_on_a_later_token(site, scope):
    inputs = random_qkv(17)
    changed = [torch.cat([x[:9], 5 - x[9:]]) for x in inputs]
    attend = fused(site, scope=scope)
    assert torch.equal(attend(*inputs)[:9], attend(*changed)[:9])
    _, *grads = with_grads(lambda *qkv: attend(*qkv)[:9], inputs)
    assert not any(grad[9:].any() for grad in grads)


@pytest.mark.parametrize("scope", SCOPES)
def test_edit_after_any_attention_equals_the_fused_one(scope):
    projection = Projection(0.25, 1.5, joint=scope == "joint")
    assert_matches(
        lambda q, k, v: edit_value(dense(None)(q, k, v), v, projection),
        dense("value-full", (0.25, 1.5), scope),
        random_qkv(15),
        torch.float64,
    )
    output, _, value = random_qkv(15)
    longer = edit_value(output, 10 * value, projection)
    torch.testing.assert_close(
        longer, edit_value(output, value, projection), rtol=0, atol=TOLERANCE[torch.float64]
    )


@pytest.mark.parametrize("site", SITES)
def test_backward_keeps_one_output_and_no_repeated_value(site):
    q, k, v = (x.requires_grad_() for x in random_qkv(64, heads=8, groups=2, dim=64))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        result = fused(site)(q, k, v)
    shared = {x.untyped_storage().data_ptr() for x in (q, k, v, result)}
    extra = sum(x.numel() for x in kept if x.untyped_storage().data_ptr() not in shared)
    assert 0 < extra <= 4 * 64 * 2 * 8  # four scalars a head


@pytest.mark.parametrize(
    ("dtype", "window", "expected"),
    [
        (torch.bfloat16, None, CudaFlash),
        (torch.float32, None, CudaEfficient),
        (torch.float16, 4, CudaEfficient),
    ],
)
def test_cuda_kernels_fit_their_operators_schemas(dtype, window, expected):
    """The meta device checks arguments and shapes; `make test-gpu` checks the numbers."""
    inputs = [x.to("meta", dtype).requires_grad_() for x in random_qkv(37, dim=20)]
    visible = window and causal_mask(37, 37, inputs[0].device, window)
    assert isinstance(torch_kernel(inputs[0], inputs[1], SCALE, visible), expected)
    output = fused("value-exclude-self", visible=visible)(*inputs)
    grads = torch.autograd.grad(output.sum(), inputs)
    assert [x.shape for x in (output, *grads)] == [x.shape for x in (inputs[0], *inputs)]
