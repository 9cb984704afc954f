"""The replaced child, called as TE calls it, through TE's real `fused_attn_fwd` and `fused_attn_bwd`."""

import contextlib
import copy
import sys
from types import SimpleNamespace

import pytest
import torch

from megatron_ext.geometry.errors import DirgeoError
from megatron_ext.geometry.projection import Projection
from megatron_ext.mcore.te_exclude_self import exclude_self_on
from tests.support import te_wheel
from tests.support.numerics import SCALE, assert_matches, random_qkv, with_grads
from tests.support.te_cases import cumulative, dense, packed, padded


@pytest.fixture(params=te_wheel.VERSIONS)
def te(request, monkeypatch):
    binary, backend = te_wheel.load(request.param, monkeypatch)

    def stock(**child_settings):
        return te_wheel.Parent(request.param, backend, SCALE, **child_settings)

    def edited(projection=None, **child_settings):
        attention = stock(**child_settings)
        exclude_self_on(attention, projection or Projection())
        return attention

    return SimpleNamespace(binary=binary, stock=stock, edited=edited)


def check(attention, plain, inputs, dtype=torch.float64, **resolved):
    assert_matches(lambda *qkv: attention(*qkv, **resolved), plain, inputs, dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("scales", "scope"), [((0, 1), "head"), ((0, 0), "head"), ((0.5, 1.5), "joint")])
def test_dense(te, scales, scope, dtype):
    attention = te.edited(Projection(*scales, joint=scope == "joint"))
    check(attention, dense(scales, scope), random_qkv(13, dim=16), dtype)


def test_a_sliding_window(te):
    check(te.edited(), dense(window=3), random_qkv(13), window_size=(3, 0))


def test_views_of_one_buffer_survive_offloading(te):
    attention, (q, k, v) = te.edited(), random_qkv(9, heads=2)

    def from_buffer(*qkv):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.transpose(0, -1).contiguous(), reload):
            return attention(*torch.stack(qkv, -2).unbind(-2), qkv_layout="sbh3d")

    def reload(x):  # the same values with other strides
        return x.transpose(0, -1)

    assert_matches(from_buffer, dense(), (q, k, v), torch.float64)


def test_dense_with_garbage_in_the_padding(te):
    lengths = {"cu_seqlens_q": cumulative([9, 0, 4]), "cu_seqlens_kv": cumulative([9, 0, 4])}
    check(te.edited(), padded([9, 0, 4]), random_qkv(9, batch=3), attn_mask_type="padding_causal", **lengths)


@pytest.mark.parametrize("dense_stats", [False, True])
@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("slots", [None, [8, 2, 1, 0, 8]], ids=["tail padding", "padding between"])
def test_packed_with_garbage_in_the_padding(te, slots, window, dense_stats):
    te.binary.dense_stats, lengths = dense_stats, [5, 0, 1, 0, 7]
    resolved = {"attn_mask_type": "padding_causal", "window_size": (-1 if window is None else window, 0)}
    for side in ("q", "kv"):
        resolved[f"cu_seqlens_{side}"] = cumulative(lengths)
        resolved[f"cu_seqlens_{side}_padded"] = slots and cumulative(slots)
        resolved[f"max_seqlen_{side}"] = 7
    inputs = [x[:, 0] for x in random_qkv(23)]
    check(te.edited(), packed(lengths, slots or lengths, window=window), inputs, **resolved)


def test_decoding_from_megatrons_cache(te):
    attention = te.edited().eval()
    resolved = {"attn_mask_type": "no_mask", "window_size": (-1, -1), "bottom_right_diagonal": True}
    assert_matches(
        lambda q, k, v: attention(q[-1:], k, v, **resolved),
        lambda *qkv: dense()(*qkv)[-1:],
        random_qkv(9),
        torch.float64,
    )
    q, k, v = random_qkv(9)
    with pytest.raises(DirgeoError, match="not the last keys"):
        attention(q[:3], k, v)


def test_the_childs_settings_reach_the_kernel(te):
    @contextlib.contextmanager
    def tracker():
        te.binary.calls.append("forked")
        yield
        te.binary.calls.append("restored")

    with_grads(te.edited(deterministic=True, attention_dropout_ctx=tracker), random_qkv(3))
    forked, _, restored, backward = te.binary.calls
    assert (forked, restored, backward.deterministic) == ("forked", "restored", True)


def test_state_dict_keys_stay_as_they_are(te):
    assert te.edited().state_dict().keys() == te.stock().state_dict().keys()
    te.edited().load_state_dict(te.stock().state_dict())


def test_another_backend_is_an_error_on_every_call_and_in_copies(te):
    attention, inputs = te.edited(), random_qkv(3)
    duplicate = copy.deepcopy(attention)
    for call in (attention, attention.forward, duplicate):
        call(*inputs)
        with pytest.raises(DirgeoError, match="--attention-backend fused"):
            call(*inputs, use_fused_attention=False)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"core_attention_bias": torch.zeros(2)}, "attention bias"),
        ({"core_attention_bias_type": "alibi"}, "ALiBi"),
        ({"cp_group": SimpleNamespace(size=lambda: 2)}, "context parallelism"),
        ({"cp_group": [SimpleNamespace(size=lambda n=n: n) for n in (1, 2)]}, "context parallelism"),
        ({"fp8": True}, "FP8"),
        ({"inference_params": object()}, "KV cache"),
        ({"packed_qkv": torch.zeros(2)}, "qkv_layer"),
        ({"qkv_layout": "bshd_bshd_bshd"}, "bshd"),
        ({"qkv_layout": "thd_sbhd_sbhd"}, "thd_sbhd"),
        ({"score_mod": print}, "score_mod"),
        ({"softmax_offset": torch.zeros(2)}, "sinks"),
        ({"softcap": 0.0}, "softcap.*does not know"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(te, options, named):
    attention = te.edited()
    attention.fused_attention.register_forward_pre_hook(
        lambda _, args, usual: (args, usual | options), with_kwargs=True
    )
    with pytest.raises(DirgeoError, match=named):
        attention(*random_qkv(3))
    assert not te.binary.calls


def test_unequal_lengths_for_queries_and_keys_are_refused(te):
    with pytest.raises(RuntimeError, match="same sequence lengths"):
        te.edited()(*random_qkv(3), attn_mask_type="padding_causal", cu_seqlens_kv=cumulative([3, 2]))


def test_dropout_is_refused_only_while_it_acts(te):
    attention = te.edited(attention_dropout=0.1)
    with pytest.raises(DirgeoError, match="dropout"):
        attention(*random_qkv(3))
    check(attention.eval(), dense(), random_qkv(3))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"attention_type": "cross"}, "cross-attention"),
        ({"softmax_type": "learnable"}, "sinks"),
        ({"return_max_logit": True}, "qk-clip"),
    ],
)
def test_settings_are_refused_when_the_model_is_built(te, settings, named):
    with pytest.raises(DirgeoError, match=named):
        te.edited(**settings)


def test_a_second_edit_is_refused(te):
    with pytest.raises(DirgeoError, match="already"):
        exclude_self_on(te.edited(), Projection())


def test_the_version_range(te):
    for version in ("2.15.0.dev0", "2.17.1+4329ff84", "2.21.3"):
        sys.modules["transformer_engine"].__version__ = version
        te.edited()
    for version in ("2.14.1", "2.22.0.dev0+abc", "3.0"):
        sys.modules["transformer_engine"].__version__ = version
        with pytest.raises(DirgeoError, match=r"2\.15 to 2\.21"):
            te.edited()
