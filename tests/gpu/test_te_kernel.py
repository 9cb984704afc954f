"""`value-exclude-self` on the real Transformer Engine."""

import importlib

import pytest
import torch

from megatron_ext.geometry.errors import DirgeoError
from megatron_ext.geometry.projection import Projection
from megatron_ext.mcore.te_exclude_self import exclude_self_on
from tests.support.numerics import SCALE, assert_matches, random_qkv
from tests.support.te_cases import cumulative, dense, packed, padded

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

HEADS, GROUPS, DIM = 4, 2, 64


@pytest.fixture
def stock(monkeypatch):
    """Builds TE's attention, allowed one backend only."""
    te = pytest.importorskip("transformer_engine.pytorch")
    # TE remembers its last choice of backend, whatever the environment says by now.
    choice = importlib.import_module(te.DotProductAttention.__module__)._attention_backends

    def build(backend="FUSED", **settings):
        for name in ("FLASH", "FUSED", "UNFUSED"):
            monkeypatch.setenv(f"NVTE_{name}_ATTN", str(int(name == backend)))
        choice["backend_selection_requires_update"] = True
        return te.DotProductAttention(HEADS, DIM, num_gqa_groups=GROUPS, softmax_scale=SCALE, **settings)

    yield build
    choice["backend_selection_requires_update"] = True


def inputs(length, batch=2):
    q, k, v = random_qkv(length, HEADS, GROUPS, DIM, batch)
    return q / 3, k, v / 3  # dot products of the size that the tolerances were set for


def check(attention, plain, qkv, dtype=torch.bfloat16, projection=None, **arguments):
    exclude_self_on(attention, projection or Projection())
    # Freed memory is handed out again, so that what TE leaves uninitialised is likely to be NaN.
    torch.full((2**17,), torch.nan, device="cuda")
    assert_matches(lambda *x: attention(*x, **arguments), plain, qkv, dtype, "cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("scales", "scope"), [((0, 1), "head"), ((0, 0), "head"), ((0.5, 1.5), "joint")])
def test_dense(stock, scales, scope, dtype):
    check(stock(), dense(scales, scope), inputs(192), dtype, Projection(*scales, joint=scope == "joint"))


def test_a_sliding_window(stock):
    check(stock(window_size=(16, 0)), dense(window=16), inputs(192))


def test_dense_with_padding(stock):
    lengths = cumulative([128, 37], "cuda")
    attention = stock(attn_mask_type="padding_causal")
    check(attention, padded([128, 37]), inputs(128), cu_seqlens_q=lengths, cu_seqlens_kv=lengths)


@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("slots", [None, [64, 8, 80]], ids=["tail padding", "padding between"])
def test_packed(stock, slots, window):
    lengths, arguments = [50, 1, 77], {}
    for side in ("q", "kv"):
        arguments[f"cu_seqlens_{side}"] = cumulative(lengths, "cuda")
        arguments[f"cu_seqlens_{side}_padded"] = slots and cumulative(slots, "cuda")
        arguments[f"max_seqlen_{side}"] = 128
    attention = stock(attn_mask_type="padding_causal", qkv_format="thd", window_size=(window or -1, 0))
    qkv = [x[:, 0] for x in inputs(160, batch=1)]
    check(attention, packed(lengths, slots or lengths, window=window), qkv, **arguments)


def test_state_dict_keys_stay_as_they_are(stock):
    attention = stock()
    before = attention.state_dict()
    exclude_self_on(attention, Projection())
    assert attention.state_dict().keys() == before.keys()
    attention.load_state_dict(before)


def test_another_backend_is_an_error(stock):
    with pytest.raises(DirgeoError, match="another backend"):
        check(stock("UNFUSED"), dense(), inputs(64))
