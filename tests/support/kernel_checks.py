"""The numeric checks of the Triton passes, shared by Triton's interpreter and by a real GPU."""

from contextlib import contextmanager

import pytest
import torch

from megatron_ext.geometry import reference, torch_passes
from megatron_ext.geometry.attention import edited_attention
from megatron_ext.geometry.functional import edit_residual, edit_value
from megatron_ext.geometry.opaque_attention import SelfWeights, edit_around
from megatron_ext.geometry.projection import Diagonal, Projection
from megatron_ext.geometry.torch_attention import torch_kernel
from megatron_ext.geometry.triton import passes
from tests.support.numerics import SCALE, assert_matches, dense, random_qkv, with_grads, worst_relative_error

FULL, EXCLUDE_SELF = "value-full", "value-exclude-self"
COMPILE_CASES = ["residual", "value", "attention", "attention-joint"]
SIXTEEN_BITS = [torch.bfloat16, torch.float16]


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def attend(site, projection, visible=None, passes=passes):
    def function(q, k, v):
        kernel = torch_kernel(q, k, SCALE, None if visible is None else visible.to(q.device))
        return edited_attention(q, k, v, kernel, projection, site == EXCLUDE_SELF, passes)

    return function


def flash_attention(q, k, v):
    """Unedited. Like any fused attention, it saves q, k, v, its output and its log-sum-exp."""
    return edited_attention(q, k, v, torch_kernel(q, k, SCALE), None).flatten(-2)


def around(site, projection, passes=passes, attention=flash_attention, **options):
    """The edit around an attention of which it knows nothing but where that saves its log-sum-exp."""

    def function(q, k, v):
        weights = SelfWeights(lambda saved: saved[4][..., : len(saved[0])].permute(2, 0, 1), SCALE)
        weights = weights if site == EXCLUDE_SELF else None
        output = edit_around(attention, q, k, v, projection, weights, passes=passes, **options)
        return output.unflatten(-1, (q.size(-2), -1))

    return function


def with_clamped_values(length=7):
    """Rows of v that are zero, far below the clamp on v·v, and just below it, where it matters most."""
    q, k, v = random_qkv(length, heads=6, groups=2, dim=12)
    v[2] = 0
    v[4] *= 1e-8
    v[5, 0, 1] *= 7e-7 / v[5, 0, 1].norm()
    return q, k, v


def plain_edit_value(scales, scope):
    def function(output, value):
        value = value.repeat_interleave(output.size(-2) // value.size(-2), -2)
        first = -2 if scope == "joint" else -1
        return reference.edit(output.flatten(first), value.flatten(first), *scales).view(output.shape)

    return function


class TwinRanks(Projection):
    """A rank whose partner holds copies of its heads, so that the all-reduce doubles every sum."""

    def sum_over_ranks(self, partial):
        assert partial.is_contiguous()
        return partial.mul_(2)


class PassesChecks:
    device: str

    def check_attention(self, inputs, dtype, site, scales=(0, 1), scope="head"):
        fast = attend(site, Projection(*scales, joint=scope == "joint"))
        assert_matches(fast, dense(site, scales, scope), inputs, dtype, self.device)

    @pytest.mark.parametrize("scales", [(0, 1), (0, 0), (-1, 2), (3, 0.7)])
    @pytest.mark.parametrize("scope", ["head", "joint"])
    @pytest.mark.parametrize("site", [FULL, EXCLUDE_SELF])
    def test_attention_with_zero_and_vanishing_values(self, site, scope, scales):
        self.check_attention(with_clamped_values(), torch.float32, site, scales, scope)

    @pytest.mark.parametrize(
        ("site", "scales", "scope"),
        [
            (FULL, (0, 1), "head"),
            (FULL, (0.5, 1.5), "joint"),
            (FULL, (1, 0), "head"),
            (EXCLUDE_SELF, (0, 1), "head"),
        ],
    )
    def test_around_an_opaque_attention(self, site, scales, scope):
        fast = around(site, Projection(*scales, joint=scope == "joint"))
        assert_matches(fast, dense(site, scales, scope), with_clamped_values(), torch.float32, self.device)

    def test_the_default_edit_lends_its_output_and_gets_it_back(self):
        seen = {}

        class Watched(torch.autograd.Function):
            @staticmethod
            def forward(ctx, output):
                ctx.save_for_backward(output)
                seen["forward"] = output.data_ptr()
                return output

            @staticmethod
            def backward(ctx, grad):
                seen["backward"] = ctx.saved_tensors[0].data_ptr()
                return grad

        inputs = [x.to(self.device, torch.float32).requires_grad_() for x in with_clamped_values()]
        output = around(FULL, Projection(), attention=lambda *qkv: Watched.apply(flash_attention(*qkv)))(
            *inputs
        )
        before = output.detach().clone()
        first, second = (
            torch.autograd.grad(output, inputs, before.flip(0), retain_graph=True) for _ in range(2)
        )
        assert seen["forward"] == seen["backward"] == output.data_ptr()
        torch.testing.assert_close(output, before)  # a delayed weight gradient reads it afterwards
        torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)

    @pytest.mark.parametrize("scales", [(0, 1), (0, 0)])
    def test_fp16_with_values_in_the_hundreds(self, scales):
        q, k, v = random_qkv(9, dim=24)
        fast, plain = attend(EXCLUDE_SELF, Projection(*scales)), dense(EXCLUDE_SELF, scales)
        assert worst_relative_error(fast, plain, (q, k, 500 * v), torch.float16, self.device) < 1e-2

    @pytest.mark.parametrize("scales", [(0, 1), (0, 0)])
    @pytest.mark.parametrize("dtype", SIXTEEN_BITS)
    def test_attention_in_sixteen_bits(self, dtype, scales):
        self.check_attention(random_qkv(9, dim=24), dtype, EXCLUDE_SELF, scales)

    @pytest.mark.parametrize("scope", ["head", "joint"])
    def test_views_of_a_fused_qkv_over_several_tiles(self, scope):
        def split(function):  # as Megatron lays it out: for each group its queries, its key, its value
            return lambda qkv: function(qkv[..., 0, :], qkv[..., 1, :], qkv[..., 2, :])

        fast = attend(EXCLUDE_SELF, Projection(joint=scope == "joint"))
        plain = dense(EXCLUDE_SELF, scope=scope)
        assert_matches(split(fast), split(plain), [randn(7, 3, 3, 3, 72)], torch.float32, self.device)

    def test_cached_keys_and_values_narrower_than_keys(self):
        q, k, v = random_qkv(7, dim=24)
        assert_matches(
            lambda q, k, v: attend(EXCLUDE_SELF, Projection())(q[-3:], k, v),
            lambda q, k, v: dense(EXCLUDE_SELF)(q, k, v)[-3:],
            (q, k, v[..., :8]),
            torch.float32,
            self.device,
        )

    @pytest.mark.parametrize("scales", [(0, 1), (0.5, 0)])
    @pytest.mark.parametrize("site", [FULL, EXCLUDE_SELF])
    def test_joint_scope_sums_over_ranks_in_both_directions(self, site, scales):
        def whole(*qkv):  # the partner's copies send the same gradient to their own inputs as ours do
            output = dense(site, scales, "joint")(*(torch.cat([x, x], 2) for x in qkv))
            return (output[:, :, :6] + output[:, :, 6:]) / 2

        fast = attend(site, TwinRanks(*scales, joint=True, group="both"))
        assert_matches(fast, whole, random_qkv(5, heads=6, groups=3), torch.float32, self.device)

    def test_joint_scope_uses_what_the_all_reduce_returns(self):
        class Skewed(Projection):
            def sum_over_ranks(self, partial):
                return partial.add_(3)

        projection = Skewed(joint=True, group="both")
        inputs = [x.to(self.device, torch.float32) for x in random_qkv(5)]
        got, wanted = (
            with_grads(attend(EXCLUDE_SELF, projection, passes=each), inputs)
            for each in (passes, torch_passes)
        )
        torch.testing.assert_close(got, wanted)

    def test_a_token_that_does_not_see_itself_gets_the_full_edit(self):
        q, k, v = (30 * x.to(self.device, torch.float32) for x in random_qkv(5))
        diagonal = Diagonal(q, k, torch.full_like(q[..., 0], torch.inf), SCALE)
        edited, saved = passes.value_forward(q, v, Projection(), diagonal)
        grads = passes.value_backward(q.flip(0), q, v, saved, Projection(), False)
        torch.testing.assert_close(edited, plain_edit_value((0, 1), "head")(q, v), rtol=0, atol=1e-4)
        assert not grads.self_logit.any()
        assert torch.equal(grads.kernel_output, q)

    @pytest.mark.parametrize("size", [0, 1e-25, 1e20])
    def test_gradients_scale_with_the_incoming_gradient(self, size):
        inputs = [x.to(self.device, torch.float32) for x in random_qkv(5)]
        _, *scaled = with_grads(lambda *qkv: attend(EXCLUDE_SELF, Projection())(*qkv) * size, inputs)
        _, *unit = with_grads(dense(EXCLUDE_SELF), [x.double() for x in inputs])
        torch.testing.assert_close(scaled, [x.float() * size for x in unit], rtol=0, atol=1e-5 * size)

    @pytest.mark.parametrize("scope", ["head", "joint"])
    @pytest.mark.parametrize(
        ("tokens", "heads", "groups", "dim"),
        [((19,), 10, 2, 80), ((1, 1), 7, 1, 1), ((2, 3, 2), 3, 3, 5), ((2, 1), 20, 20, 128)],
    )
    def test_edit_value_in_any_layout(self, tokens, heads, groups, dim, scope):
        projection = Projection(0.25, 1.5, joint=scope == "joint")

        def scrambled(x):  # the same values, with the order of the dimensions reversed in memory
            order = list(reversed(range(x.dim())))
            return x.permute(order).contiguous().permute(order)

        assert_matches(
            lambda o, v: edit_value(o, scrambled(v), projection, passes),
            plain_edit_value((0.25, 1.5), scope),
            (randn(*tokens, heads, dim), randn(*tokens, groups, dim, seed=1)),
            torch.float32,
            self.device,
        )

    @pytest.mark.parametrize(
        ("shape", "dtype", "scales", "add"),
        [
            ((7, 2, 24), torch.float32, (0, 1), True),
            ((7, 2, 24), torch.float32, (0, 0), False),
            ((7, 2, 24), torch.float32, (0.5, 1.5), True),
            ((4, 2560), torch.float32, (-1, 2), False),
            *(((5, 1, 200), dtype, (0, 1), True) for dtype in SIXTEEN_BITS),
        ],
    )
    def test_residual(self, shape, dtype, scales, add):
        update, stream, bias = randn(*shape), randn(*shape, seed=1), randn(shape[-1], seed=2)
        stream[2] = 0

        def fast(y, z, b=None):
            return edit_residual(y, z, Projection(*scales), b, add, passes, result_is_kept=b is not None)

        def plain(y, z, b=0):
            return add * z + reference.edit(y + b, z, *scales)

        assert_matches(fast, plain, (update, stream, bias), dtype, self.device)
        if dtype != torch.float16:  # where the true gradient would overflow
            stream[3] *= 1e-8
        assert_matches(fast, plain, (update, stream), dtype, self.device)

    def test_an_fp32_stream_and_a_broadcast_gradient(self):
        inputs = [randn(5, 40).bfloat16(), randn(5, 40, seed=1).float()]
        y, z = (x.to(self.device).requires_grad_() for x in inputs)
        result = edit_residual(y, z, Projection(), passes=passes)
        expected = z + reference.edit(y.float(), z, 0, 1)
        torch.testing.assert_close(result, expected)
        result += 1  # not a view, or autograd would forbid this
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (y, z)) for x in (result, expected)))

    def test_offsets_past_two_to_the_31(self):
        # An odd width keeps the strides in single elements. On a CPU only the written pages take memory.
        memory = torch.empty(2**31 + 64, dtype=torch.float16, device=self.device)
        output = randn(3, 3, 7).to(self.device, torch.float16)
        for strides in [(2**30, 8, 1), (8, 2**30, 1)]:
            value = memory.as_strided((3, 3, 7), strides).copy_(randn(3, 3, 7, seed=1))
            expected = edit_value(output, value.contiguous(), Projection(), passes)
            torch.testing.assert_close(edit_value(output, value, Projection(), passes), expected)

    def test_no_tokens(self):
        empty = torch.empty(0, 2, 4, 8, device=self.device)
        results = with_grads(lambda o, v: edit_value(o, v, Projection(), passes), [empty, empty])
        assert [x.shape for x in results] == [empty.shape] * 3

    @pytest.mark.parametrize("shape", [(4, 2, 8), (5, 3, 8), (5, 2, 4)])
    def test_values_that_do_not_fit_are_refused(self, shape):
        output, value = torch.ones(5, 4, 8, device=self.device), torch.ones(shape, device=self.device)
        with pytest.raises(ValueError, match="shape"):
            edit_value(output, value, Projection(), passes)


@contextmanager
def lone_rank(backend):
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


def check_compiles_whole(case, device, backend="aot_eager", dynamic=False, group=None):
    """One graph, whose results and gradients are those of the eager call."""
    projection = Projection(0.25, 1.5, joint=case.endswith("joint"), group=group)
    q, k, v = (x.to(device, torch.float32) for x in random_qkv(5))
    if case == "residual":
        inputs = k, v, q[0, 0, 0]

        def function(y, z, b):
            return edit_residual(2 * y, z, projection, b)
    elif case.startswith("value"):
        inputs = q, torch.cat([k, v], -1)

        def function(o, kv):
            return edit_value(2 * o, kv[..., 8:], projection)
    else:
        inputs = q, k, v
        function = attend(EXCLUDE_SELF, projection, passes=None)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend, dynamic=dynamic)
    torch.testing.assert_close(with_grads(compiled, inputs), with_grads(function, inputs))
