"""What exclude-self refuses on Transformer Engine, and how it notices that TE has changed."""

from types import SimpleNamespace

import pytest
import torch
import transformer_engine

from megatron_ext.errors import DirgeoError
from megatron_ext.geometry.projection import Projection
from megatron_ext.mcore.te.exclude_self import exclude_self_on
from tests.support.te_cases import cumulative, dense
from tests.support.te_checks import compare, edited, inputs, only_backend

REFUSED = [
    ({"core_attention_bias": torch.zeros(2)}, "attention bias"),
    ({"core_attention_bias_type": "alibi"}, "ALiBi"),
    ({"load_balancing_strategy": SimpleNamespace(name="NO_LOAD_BALANCE")}, "contiguous layout"),
    ({"cp_group": SimpleNamespace(size=lambda: 4), "cp_comm_type": "a2a"}, "2 key-value heads among 4"),
    ({"fp8": True}, "FP8"),
    ({"inference_params": object()}, "KV cache"),
    ({"packed_qkv": torch.zeros(2)}, "qkv_layer"),
    ({"qkv_layout": "bshd_bshd_bshd"}, "bshd"),
    ({"qkv_layout": "thd_sbhd_sbhd"}, "thd_sbhd"),
    ({"score_mod": print}, "score_mod"),
    ({"softcap": 0.0}, "softcap.*does not know"),
]


def call(attention, queries=8, **arguments):
    q, k, v = (x.half().requires_grad_() for x in inputs(8))
    with only_backend("FUSED"):
        return attention(q[:queries], k, v, **arguments)


def check_what_cannot_be_exact_is_refused_by_name():
    for options, named in REFUSED:
        attention = edited()
        attention.fused_attention.register_forward_pre_hook(
            lambda _, args, usual, options=options: (args, usual | options), with_kwargs=True
        )
        attention.fused_attention.original.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
        with pytest.raises(DirgeoError, match=named):
            call(attention)
    with pytest.raises(DirgeoError, match="not the last keys"):
        call(edited(), queries=3)
    with pytest.raises(RuntimeError, match="same sequence lengths"):
        lengths = {"cu_seqlens_q": cumulative([8, 8]), "cu_seqlens_kv": cumulative([8, 7])}
        call(edited(attn_mask_type="padding_causal"), **lengths)


def check_dropout_is_refused_only_while_it_acts():
    attention = edited(attention_dropout=0.1)
    with pytest.raises(DirgeoError, match="dropout"):
        call(attention)
    compare(attention.eval(), dense(), inputs(8), "cpu")


def check_settings_are_refused_when_the_model_is_built():
    with pytest.raises(DirgeoError, match="cross-attention"):
        edited(attention_type="cross")
    with pytest.raises(DirgeoError, match="already"):
        exclude_self_on(edited(), Projection())


def check_the_version_range():
    for version in ("2.15.0.dev0", "2.17.1+4329ff84", "2.22.3"):
        transformer_engine.__version__ = version
        edited()
    for version in ("2.14.1", "2.23.0.dev0+abc", "3.0"):
        transformer_engine.__version__ = version
        with pytest.raises(DirgeoError, match=r"2\.15 to 2\.22"):
            edited()
        edited("value-full")


def check_another_saved_fp32_tensor_is_not_taken_for_the_statistics():
    def save_one_more(module, args, output):
        torch.ones(2, 4, 8, 1, requires_grad=True).exp()

    attention = edited()
    attention.fused_attention.original.register_forward_hook(save_one_more)
    with pytest.raises(DirgeoError, match="cannot find the log-sum-exp"):
        call(attention)
