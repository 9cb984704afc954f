"""Checks of both value edits on TE's attention module, shared by the stand-in and by a real GPU.

Each takes the device. Import this module only where Transformer Engine (TE) can be imported.
"""

import copy
import importlib
import itertools
import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from transformer_engine.pytorch import DotProductAttention

from megatron_ext.errors import DirgeoError
from megatron_ext.geometry.projection import Projection
from megatron_ext.mcore.mixins import mixed
from megatron_ext.mcore.te.value_edit import TEValueEdit
from tests.support.numerics import SCALE, assert_matches, random_qkv, random_sinks, worst_relative_error
from tests.support.te_cases import cumulative, dense, packed, padded, with_sinks

HEADS, GROUPS, DIM = 4, 2, 64
SITES = FULL, EXCLUDE_SELF = "value-full", "value-exclude-self"


@contextmanager
def only_backend(backend):
    # TE remembers its last choice of backend, whatever the environment says by now.
    choice = importlib.import_module(DotProductAttention.__module__)._attention_backends
    allowed = {f"NVTE_{name}_ATTN": str(int(name == backend)) for name in ("FLASH", "FUSED", "UNFUSED")}
    with mock.patch.dict(os.environ, allowed):
        choice["backend_selection_requires_update"] = True
        yield
    choice["backend_selection_requires_update"] = True


def stock(heads=HEADS, groups=GROUPS, dim=DIM, **settings):
    edited_class = mixed(TEValueEdit, DotProductAttention)
    return edited_class(heads, dim, num_gqa_groups=groups, softmax_scale=SCALE, **settings)


def edited(site=EXCLUDE_SELF, scales=(0, 1), scope="head", **settings):
    attention = stock(**settings)
    attention.start_editing(Projection(*scales, joint=scope == "joint"), site == EXCLUDE_SELF)
    return attention


def inputs(length, batch=2, groups=GROUPS):
    q, k, v = random_qkv(length, HEADS, groups, DIM, batch)
    return q / 3, k, v / 3  # dot products of the size that the tolerances were set for


def compare(attention, plain, qkv, device, dtype=torch.float16, backend="FUSED", **arguments):
    # Freed memory is handed out again, so that what TE leaves uninitialised is likely to be NaN.
    torch.full((2**17,), torch.nan, device=device)
    with only_backend(backend):
        assert_matches(lambda *x: attention(*x, **arguments), plain, qkv, dtype, device)


def check_dense(device):
    edits = [((0, 1), "head"), ((0, 0), "head"), ((0.5, 1.5), "joint")]
    for site, (scales, scope), dtype in itertools.product(SITES, edits, [torch.bfloat16, torch.float16]):
        compare(edited(site, scales, scope), dense(scales, scope, site=site), inputs(72), device, dtype)


def check_value_full_on_the_unfused_backend(device):
    for scales, dtype in itertools.product([(0, 1), (0.5, 1.5)], [torch.float16, torch.bfloat16]):
        compare(edited(FULL, scales), dense(scales, site=FULL), inputs(64), device, dtype, "UNFUSED")


def check_value_full_on_flash_attn(device):
    """With one sequence TE returns the tensor that flash-attn saved, and with two a copy."""
    utils = importlib.import_module("transformer_engine.pytorch.attention.dot_product_attention.utils")
    if not utils.FlashAttentionUtils.is_installed:
        pytest.skip("flash-attn is not installed")
    for scales, batch in itertools.product([(0, 1), (0.5, 1.5)], [1, 2]):
        compare(edited(FULL, scales), dense(scales, site=FULL), inputs(64, batch), device, backend="FLASH")


def check_fp16_with_values_in_the_hundreds(device):
    q, k, v = inputs(64)
    for site in SITES:
        with only_backend("FUSED"):
            error = worst_relative_error(
                edited(site), dense(site=site), (q, k, 1500 * v), torch.float16, device
            )
        assert error < 1e-2, site


def check_a_sliding_window(device):
    for site in SITES:
        compare(edited(site, window_size=(16, 0)), dense(window=16, site=site), inputs(72), device)


def check_sinks_and_their_gradient(device):
    lengths, slots, qkv = [50, 1, 9], [56, 8, 16], inputs(80)
    bounds = {"cu_seqlens_{}": cumulative(lengths, device), "cu_seqlens_{}_padded": cumulative(slots, device)}
    packing = {name.format(x): y for name, y in (bounds | {"max_seqlen_{}": 64}).items() for x in ("q", "kv")}
    for site, (scales, scope) in itertools.product(SITES, [((0, 1), "head"), ((0.5, 1.5), "joint")]):
        learnt, plain = (
            partial(edited, site, scales, scope, softmax_type="learnable"),
            dense(scales, scope, site=site),
        )
        compare(with_sinks(learnt()), plain, [*qkv, random_sinks()], device)
        compare(
            with_sinks(learnt(attn_mask_type="padding_causal", qkv_format="thd", window_size=(16, 0))),
            packed(lengths, slots, scales=scales, scope=scope, window=16, site=site),
            [*(x[:, 0] for x in qkv), random_sinks()],
            device,
            **packing,
        )
    compare(edited(softmax_type="off-by-one"), lambda *x: dense()(*x, x[0].new_zeros(HEADS)), qkv, device)
    frozen = [x.half() for x in qkv]  # only the sinks are trained
    compare(
        partial(with_sinks(edited(softmax_type="learnable")), *(x.to(device) for x in frozen)),
        partial(dense(), *(x.double() for x in frozen)),
        [random_sinks()],
        device,
    )


def check_views_of_one_buffer(device):
    """Without rotary positions, TE reads Megatron's fused QKV in place."""
    for site in SITES:
        attention = edited(site, groups=HEADS)

        def from_buffer(*qkv, attention=attention):
            return attention(*torch.stack(qkv, -2).unbind(-2))

        compare(from_buffer, dense(site=site), inputs(64, groups=HEADS), device)


def check_dense_with_padding(device):
    lengths = cumulative([64, 37], device)
    attention = edited(attn_mask_type="padding_causal")
    exists = (torch.arange(64)[:, None] < torch.tensor([64, 37]))[..., None, None].to(device)

    def attend(*qkv):  # TE leaves the gradients of padding uninitialised
        return attention(*(x.where(exists, 0) for x in qkv), cu_seqlens_q=lengths, cu_seqlens_kv=lengths)

    compare(attend, padded([64, 37]), inputs(64), device)


def check_packed_with_padding(device):
    lengths, qkv = [50, 0, 1, 0, 77], [x[:, 0] for x in inputs(160, batch=1)]
    for site, slots, window in itertools.product(SITES, [None, [64, 2, 8, 0, 80]], [None, 16]):
        arguments = {}
        for side in ("q", "kv"):
            arguments[f"cu_seqlens_{side}"] = cumulative(lengths, device)
            arguments[f"cu_seqlens_{side}_padded"] = slots and cumulative(slots, device)
            arguments[f"max_seqlen_{side}"] = 128
        attention = edited(
            site, attn_mask_type="padding_causal", qkv_format="thd", window_size=(window or -1, 0)
        )
        compare(
            attention, packed(lengths, slots or lengths, window=window, site=site), qkv, device, **arguments
        )


def check_evaluation_and_decoding_from_megatrons_cache(device):
    q, k, v = (x.to(device, torch.float16) for x in inputs(64))
    for site in SITES:
        attention, expected = edited(site).eval(), dense(site=site)(q.float(), k.float(), v.float()).half()
        with torch.no_grad(), only_backend("FUSED"):
            torch.testing.assert_close(attention(q, k, v), expected, rtol=0, atol=5e-3)
            last = attention(q[-1:].clone(), k, v, attn_mask_type="causal_bottom_right")
            torch.testing.assert_close(last, expected[-1:], rtol=0, atol=5e-3)
        with torch.inference_mode(), only_backend("FUSED"):
            torch.testing.assert_close(
                attention(q.clone(), k.clone(), v.clone()), expected, rtol=0, atol=5e-3
            )


def check_the_largest_logit_is_passed_on(device):
    attention, largest = edited(return_max_logit=True), []

    def keeping_it(*qkv):
        output, logit = attention(*qkv)
        largest.append(logit)
        return output

    compare(keeping_it, dense(), inputs(64), device)
    with only_backend("FUSED"):
        _, expected = stock(return_max_logit=True)(*(x.to(device, torch.float16) for x in inputs(64)))
    assert torch.equal(largest[0], expected)


def check_state_dict_keys_stay_as_they_are(device):
    assert edited().state_dict().keys() == stock().state_dict().keys()
    edited().load_state_dict(stock().state_dict())


def check_another_backend_is_an_error_on_every_call_and_in_copies(device):
    attention, qkv = edited(), [x.to(device, torch.float16) for x in inputs(64)]
    for call in (attention, attention.forward, copy.deepcopy(attention)):
        with only_backend("FUSED"):
            call(*qkv)
        with only_backend("UNFUSED"), pytest.raises(DirgeoError, match="--attention-backend fused"):
            call(*qkv)
