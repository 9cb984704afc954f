"""The stand-ins compute what the binaries do, and refuse what those refuse or would misread."""

import math

import pytest
import torch

from tests.support.numerics import SCALE, assert_matches, random_qkv
from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST
from tests.support.ranks import on_ranks

LENGTH, BATCH, HEADS, DIM = 8, 2, 4, 8
RELEASES = [CI_RELEASE, *(pytest.param(release, marks=pytest.mark.slow) for release in (OLDEST, NEWEST))]


def on_te(check):
    """Make a test of a check that needs Transformer Engine in its process."""

    @pytest.mark.parametrize("release", RELEASES)
    def test(release):
        on_ranks(check, te=release)

    return test


def half(*shape):
    return torch.randn(shape).bfloat16()


def offsets(*bounds):
    return torch.tensor(bounds, dtype=torch.int32)


def refused(complaint, function, *args, **kwargs):
    with pytest.raises(RuntimeError, match=complaint):
        function(*args, **kwargs)


class Fused:
    """TE's own wrappers around the fused kernel, with arguments that a call can override."""

    def __init__(self, layout="sbhd_sbhd_sbhd", **arguments):
        from transformer_engine.pytorch.cpp_extensions import fused_attn

        self.module, self.layout = fused_attn, layout
        self.arguments = {
            **dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), LENGTH),
            **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), offsets(0, LENGTH, 2 * LENGTH)),
            **{name: half(LENGTH, BATCH, HEADS, DIM) for name in "qkv"},
            "fake_dtype": torch.bfloat16,
            "fused_attention_backend": fused_attn.FusedAttnBackend["F16_arbitrary_seqlen"],
            "qkv_layout": layout,
            "o_format": "thd" if layout[0] == "t" else "sbhd",
            "attn_mask_type": "causal",
            "window_size": (-1, 0),
        } | arguments

    def forward(self, **changes):
        return self.module.fused_attn_fwd(True, **self.arguments | changes)

    def backward(self, **changes):
        output, saved = self.forward()
        own = {"o": output, "d_o": torch.ones_like(output), "aux_ctx_tensors": saved}
        own |= {"do_format": self.arguments["o_format"], "dqkv_layout": self.layout}
        return self.module.fused_attn_bwd(**self.arguments | own | changes)


def packed_with_padding():
    """Sequences of 3 and 5 tokens, in slots of 4 and 8."""
    return Fused(
        "thd_thd_thd",
        **{name: half(12, HEADS, DIM) for name in "qkv"},
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), offsets(0, 3, 8)),
        **dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded"), offsets(0, 4, 12)),
        attn_mask_type="padding_causal",
    )


@on_te
def test_attention_refuses_dtypes_strides_and_sizes():
    fused, shape = Fused(), (LENGTH, BATCH, HEADS, DIM)
    strided = half(LENGTH, BATCH, HEADS, 2 * DIM)[..., :DIM]
    for dtype in (torch.float32, torch.float64):
        refused("dtype", fused.forward, **{name: torch.ones(shape, dtype=dtype) for name in "qkv"})
    refused("dtype", fused.forward, v=torch.ones(shape, dtype=torch.float16))
    refused("int32", fused.forward, cu_seqlens_q=torch.tensor([0, LENGTH, 2 * LENGTH]))
    refused("would be read as sbhd_sbhd_sbhd", fused.forward, v=strided)
    refused("would be read as sbh3d", fused.forward, qkv_layout="sbh3d")
    refused("16 bytes", fused.forward, q=half(math.prod(shape) + 1)[1:].view(shape))
    refused("multiples of 8", fused.forward, **{name: half(*shape[:3], 6) for name in "qkv"})
    refused("not the batch", fused.forward, max_seqlen_q=LENGTH // 2)
    refused("window allows no dropout", fused.forward, window_size=(3, 0), dropout=0.1)
    refused("padding mask", packed_with_padding().forward, attn_mask_type="causal")
    refused("in 4 rows", packed_with_padding().forward, max_seqlen_q=4)

    lse, rng_state = fused.forward()[1]
    for name in ("o", "d_o"):
        refused("contiguous", fused.backward, **{name: strided})
        refused("dtype", fused.backward, **{name: torch.ones(shape)})
    refused("dtype", fused.backward, aux_ctx_tensors=[lse.bfloat16(), rng_state])
    refused("would be read", fused.backward, aux_ctx_tensors=[lse.transpose(0, 2).contiguous(), rng_state])


@on_te
def test_padding_gets_a_zero_output_and_uninitialised_statistics():
    from tests.support.on_te import gpu

    exists = torch.tensor([1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0], dtype=torch.bool)
    fused = packed_with_padding()
    output, (by_token, _) = fused.forward()
    for x in (output, *fused.backward()[1:3]):
        assert torch.equal(x.flatten(1).ne(0).any(1), exists) and x.isfinite().all()
    assert torch.equal(by_token.isnan(), ~exists.view(-1, 1, 1).expand(12, HEADS, 1))

    gpu.set_capability(gpu.RTX_BLACKWELL)
    _, (by_sequence, _) = fused.forward()
    assert by_sequence.shape == (2, HEADS, LENGTH, 1)
    assert torch.equal(by_sequence[1, :, :5], by_token[4:9].transpose(0, 1))
    assert by_sequence[0, :, 3:].isnan().all() and by_sequence[1, :, 5:].isnan().all()


@on_te
def test_gradients_come_in_the_layout_that_is_asked_for():
    fused = Fused()
    separate = fused.backward()[:3]
    assert all(x.is_contiguous() and x._base is None for x in separate)
    for layout, head_stride, buffers in (
        ("sbh3d", 3 * DIM, 1),
        ("sb3hd", DIM, 1),
        ("sbhd_sbh2d", 2 * DIM, 2),
    ):
        gradients = fused.backward(dqkv_layout=layout)[:3]
        assert len({x.untyped_storage().data_ptr() for x in gradients}) == buffers
        assert gradients[2].stride(2) == head_stride and not gradients[2].is_contiguous()
        assert all(map(torch.equal, gradients, separate))


@on_te
def test_the_backward_pass_reads_the_output_only_along_its_gradient():
    fused = Fused()
    output, saved = fused.forward()
    d_output = torch.zeros_like(output).index_fill(3, torch.tensor(0), 1)
    across = output.index_fill(3, torch.tensor(1), 100)
    stock, same, other = (
        fused.backward(o=o, d_o=d_output, aux_ctx_tensors=saved)[0]
        for o in (output, across, output + d_output)
    )
    assert torch.equal(stock, same) and not torch.equal(stock, other)


@on_te
def test_attention_rounds_its_weights_to_16_bits():
    """One key has weight 1 and value 1, and the other about 1/3 and -3. Rounding decides what is left."""
    q, k, v = (torch.zeros(2, 1, 1, DIM, dtype=torch.float16) for _ in range(3))
    q[1, ..., 0], k[1, ..., 0], v[0], v[1] = 1, -1, 1, -3
    shapes = {
        "max_seqlen_q": 2,
        "max_seqlen_kv": 2,
        "cu_seqlens_q": offsets(0, 2),
        "cu_seqlens_kv": offsets(0, 2),
    }
    output, _ = Fused(q=q, k=k, v=v, fake_dtype=q.dtype, attn_scale=math.log(3), **shapes).forward()
    third = torch.tensor(1 / 3).half().item()
    assert output[1, 0, 0, 0].item() == pytest.approx((1 - 3 * third) * 3 / 4, rel=1e-2)


def dense_attention(q, k, v, sinks=None, window=LENGTH, kept=1):
    """The output and each head's largest logit."""
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    visible = torch.ones(len(q), len(k), dtype=torch.bool).tril().triu(-window)
    logits = (SCALE * torch.einsum("tbhd,sbhd->bhts", q, k)).where(visible, -torch.inf)
    sinks = q.new_full((HEADS,), -torch.inf) if sinks is None else sinks
    weights = torch.cat([logits, sinks.view(-1, 1, 1).expand(*logits.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("bhts,sbhd->tbhd", weights * kept, v).flatten(2), logits.amax((0, 2, 3))


def attention_module(kernel, **settings):
    import os

    from transformer_engine.pytorch import DotProductAttention
    from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

    os.environ.update(
        {f"NVTE_{name}_ATTN": str(int(name == kernel)) for name in ("FLASH", "FUSED", "UNFUSED")}
    )
    _attention_backends["backend_selection_requires_update"] = True
    return DotProductAttention(HEADS, DIM, num_gqa_groups=2, softmax_scale=SCALE, **settings)


@on_te
def test_each_attention_kernel_matches_the_dense_one():
    qkv = random_qkv(LENGTH)
    for kernel in ("FUSED", "FLASH", "UNFUSED"):
        for window in (LENGTH, 2):
            module = attention_module(kernel, window_size=(window if window < LENGTH else -1, 0))
            assert_matches(module, lambda *x, w=window: dense_attention(*x, window=w)[0], qkv, torch.float16)


@on_te
def test_sinks_and_the_largest_logit_match_the_dense_ones():
    module = attention_module("FUSED", softmax_type="learnable", return_max_logit=True)

    def with_sinks(q, k, v, sinks):
        return torch.func.functional_call(module, {"softmax_offset": sinks}, (q, k, v))

    inputs = [*random_qkv(LENGTH), torch.linspace(-1, 2, HEADS)]
    assert_matches(lambda *x: with_sinks(*x)[0], lambda *x: dense_attention(*x)[0], inputs, torch.float16)
    largest = with_sinks(*(x.half() for x in inputs))[1]
    torch.testing.assert_close(largest.double(), dense_attention(*inputs)[1], rtol=3e-3, atol=0)


@on_te
def test_dropout_drops_the_same_weights_in_both_passes():
    q, k, v = random_qkv(LENGTH)
    for kernel in ("FUSED", "FLASH"):
        module = attention_module(kernel, attention_dropout=0.25)

        def seeded(*qkv, module=module):
            torch.manual_seed(0)
            return module(*qkv)

        # With the identity for values, the output is the weights.
        identity = torch.eye(LENGTH).view(LENGTH, 1, 1, DIM).expand_as(v).contiguous()
        weights = seeded(q.half(), k.half(), identity.half()).unflatten(2, (HEADS, DIM)).permute(1, 2, 0, 3)
        kept = weights != 0
        assert 0.65 < kept.sum() / kept.new_ones(kept.shape).tril().sum() < 0.85
        assert_matches(
            seeded, lambda *x, m=kept: dense_attention(*x, kept=m / 0.75)[0], (q, k, v), torch.float16
        )


@on_te
def test_flash_attn_saves_its_output_and_refuses_what_the_package_does():
    from flash_attn import flash_attn_func, flash_attn_varlen_func

    q, k, v = (half(BATCH, LENGTH, HEADS, DIM).requires_grad_() for _ in range(3))
    output = flash_attn_func(q, k, v, causal=True)
    saved = [x.data_ptr() for x in output.grad_fn.saved_tensors[:4]]
    assert saved == [x.data_ptr() for x in (q, k, v, output)] and output._base is not None
    refused("dtype", flash_attn_func, q.float(), k.float(), v.float())
    refused("one head size", flash_attn_func, q, k, half(BATCH, LENGTH, HEADS, 2 * DIM))
    packed = q[0], k[0], v[0]
    refused("int32", flash_attn_varlen_func, *packed, *[torch.tensor([0, 5])] * 2, 5, 5)
    output = flash_attn_varlen_func(*packed, *[offsets(0, 5)] * 2, 5, 5)
    assert output[:5].isfinite().all() and output[5:].isnan().all()


@on_te
def test_the_other_kernels_refuse_dtypes_strides_and_sizes():
    import transformer_engine_torch as tex
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    x = half(8, 8)
    refused("dtype", general_gemm, x, x.float())
    refused("contiguous", general_gemm, x, x.T)
    refused("cannot multiply", general_gemm, x, half(8, 4))
    refused("the output is", general_gemm, x, x, out=half(4, 16))

    settings = 1e-5, None, None, tex.DType.kBFloat16, 0, False
    refused("contiguous", tex.rmsnorm_fwd, x.T, half(8), *settings)
    refused("dtype", tex.rmsnorm_fwd, x.float(), half(8), *settings)
    refused("4 weights", tex.layernorm_fwd, x, half(4), half(4), *settings)

    settings = None, tex.NVTE_QKV_Format.NVTE_SBHD, False, None, 1, 0
    refused("dtype", tex.fused_rope_forward, half(4, 1, 1, 8), half(4, 1, 1, 8), *settings)
    refused("2 angles", tex.fused_rope_forward, half(4, 1, 1, 8), torch.ones(2, 1, 1, 8), *settings)

    refused("dtype", tex.scaled_softmax_forward, torch.ones(1, 1, 8, 8), 1.0)
    refused("12 keys", tex.scaled_softmax_forward, half(1, 1, 8, 12), 1.0)

    refused("equal chunks", tex.thd_get_partitioned_indices, offsets(0, 6, 16), 16, 2, 0)
    refused("16 bytes", tex.thd_read_half_tensor, half(8, 1, 4), offsets(0, 8), 1)
    refused("packed is False", tex.thd_read_second_half_lse, torch.ones(2, 8), offsets(0, 8), False, 4)

    overflow = torch.zeros(1, dtype=torch.int32)
    refused("dtype", tex.multi_tensor_l2norm, 2048, overflow, [[x, x.float()]], False)
    refused("contiguous", tex.multi_tensor_l2norm, 2048, overflow, [[x[:, :4]]], False)
    with pytest.raises(NotImplementedError, match="group_quantize"):
        tex.group_quantize(x, None)


@on_te
def test_writes_through_a_pointer_bump_no_version():
    from transformer_engine.pytorch.cpp_extensions import general_gemm
    from transformer_engine.pytorch.optimizers import FusedAdam

    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 8)) for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.3, "betas": (0.8, 0.9)}
    optimizers = FusedAdam([ours], **settings), torch.optim.AdamW([theirs], **settings)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(8)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert ours._version == 0 < theirs._version

    total = torch.ones(8, 8)
    general_gemm(torch.eye(8), torch.eye(8), out=total, accumulate=True)
    assert torch.equal(total, 1 + torch.eye(8)) and total._version == 0
    assert Fused().forward()[0]._version == 0
