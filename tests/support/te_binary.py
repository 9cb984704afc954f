"""A CPU stand-in for `transformer_engine_torch`, as strict about memory as the real one is trusting.

cuDNN takes strides from the layout's name, so a tensor that does not have them fails an assertion here. What
the real one leaves uninitialised is NaN. Unlike it, this one also takes fp64, so that tests can be tight.
"""

import enum
import itertools
from unittest import mock

import torch

FORWARD = """max_q max_kv is_training scale dropout fast_zero_fill layout o_format scale_format bias_type mask
softmax window bottom_right cu_q cu_kv q k v dtype padded_q padded_kv table_k table_v s_quantizer o_quantizer
bias offset generator rng_elements return_max_logit cuda_graph"""
BACKWARD = """max_q max_kv scale dropout fast_zero_fill layout o_format do_format dqkv_layout scale_format
do_scale_format bias_type mask softmax window bottom_right deterministic cu_q cu_kv q k v o d_o dtype aux
padded_q padded_kv s_quantizer dp_quantizer dqkv_quantizer cuda_graph"""


class Names:
    """An enumeration whose members are their own names."""

    def __getattr__(self, name):
        return name.removeprefix("NVTE_").lower()


class Backend(enum.IntEnum):
    NVTE_No_Backend = -1
    NVTE_F16_arbitrary_seqlen = 1
    NVTE_FP8 = 2


Backend.NVTE_F16_max512_seqlen = 0  # older releases name it; newer ones insist that it is no member


class Binary:
    NVTE_QKV_Layout = NVTE_QKV_Format = NVTE_Bias_Type = NVTE_Mask_Type = NVTE_Softmax_Type = Names()
    NVTE_Fused_Attn_Backend = Backend
    DType = mock.Mock()

    def __init__(self):
        self.dense_stats = False
        """Whether packed sequences get `[batch, heads, longest, 1]` statistics, as on some GPUs."""
        self.calls = []

    def fused_attn_fwd(self, *arguments):
        call = self._read(FORWARD, arguments)
        q, packed = call.q, call.q.dim() == 3
        output = q.new_full((*q.shape[:-1], call.v.size(-1)), 0 if packed else torch.nan)
        by_token = packed and not self.dense_stats
        shape = (len(q), q.size(-2), 1) if by_token else (len(call.cu_q) - 1, q.size(-2), call.max_q, 1)
        stats = torch.full(shape, torch.nan, dtype=torch.promote_types(q.dtype, torch.float32))
        for index, rows, _, (_, _, v), logits in _sequences(call):
            output[rows] = torch.einsum("hts,shd->thd", logits.softmax(-1), v).to(q.dtype)
            _stats_of(stats, index, rows, logits).copy_(logits.logsumexp(-1, keepdim=True))
        return [output, stats, torch.zeros(2, dtype=torch.int64)]

    def fused_attn_bwd(self, *arguments):
        call = self._read(BACKWARD, arguments)
        stats, rng_state = call.aux
        assert (call.do_format, call.dqkv_layout) == (call.o_format, call.layout)
        assert isinstance(call.aux, list) and stats.is_contiguous() and rng_state.dtype == torch.int64
        assert stats.size(-1) == 1
        for x in (call.o, call.d_o):
            assert x.is_contiguous() and x.dtype == call.dtype and x.shape[:-1] == call.q.shape[:-1]
        d_q, d_k, d_v = map(torch.zeros_like, (call.q, call.k, call.v))
        for index, rows, columns, (q, k, v), logits in _sequences(call):
            o, d_o = call.o[rows].double(), call.d_o[rows].double()
            weights = (logits - _stats_of(stats, index, rows, logits)).exp()
            row_sum = torch.einsum("thd,thd->ht", d_o, o)[..., None]  # a flash backward's only use of O
            d_logits = call.scale * weights * (torch.einsum("thd,shd->hts", d_o, v) - row_sum)
            d_q[rows] = torch.einsum("hts,shd->thd", d_logits, k).to(call.dtype)
            for total, left, right in ((d_k, d_logits, q), (d_v, weights, d_o)):
                by_head = torch.einsum("hts,thd->shd", left, right)
                total[columns] = by_head.unflatten(1, (total.size(-2), -1)).sum(2).to(call.dtype)
        return [d_q, d_k, d_v, None, None]

    def _read(self, names, arguments):
        call = mock.Mock(spec=[], **dict(zip(names.split(), arguments, strict=True)))
        self.calls.append(call)
        assert call.o_format == {3: "thd", 4: "sbhd"}[call.q.dim()]
        assert call.layout == "_".join([call.o_format] * 3)
        assert all(x.is_contiguous() and x.dtype == call.dtype for x in (call.q, call.k, call.v))
        assert (call.dropout, call.bias_type, call.softmax) == (0, "no_bias", "vanilla_softmax")
        assert "causal" not in call.mask or call.window[1] == 0
        offsets = [call.cu_q, call.cu_kv]
        if call.o_format == "thd":
            assert "padding" in call.mask
            offsets += [call.padded_q, call.padded_kv]
        else:
            assert (call.max_q, call.max_kv, len(call.cu_q) - 1) == (len(call.q), len(call.k), call.q.size(1))
        assert all(x.dtype == torch.int32 and x.is_contiguous() and len(x) == len(call.cu_q) for x in offsets)
        return call


def _sequences(call):
    """Each sequence's number, its query and key rows, its q, k and v in fp64, and its masked logits."""
    for index, queries, keys in zip(itertools.count(), call.cu_q.diff().tolist(), call.cu_kv.diff().tolist()):
        if call.o_format == "thd":
            first_q, first_k = int(call.padded_q[index]), int(call.padded_kv[index])
            rows, columns = slice(first_q, first_q + queries), slice(first_k, first_k + keys)
        else:
            if "padding" not in call.mask:
                queries, keys = call.max_q, call.max_kv
            rows, columns = (slice(queries), index), (slice(keys), index)
        q = call.q[rows].double()
        k, v = (x[columns].double().repeat_interleave(q.size(1) // x.size(-2), 1) for x in (call.k, call.v))
        ahead = torch.arange(keys) - torch.arange(queries)[:, None] - call.bottom_right * (keys - queries)
        left, right = (torch.inf if bound < 0 else bound for bound in call.window)
        logits = call.scale * torch.einsum("thd,shd->hts", q, k)
        yield (
            index,
            rows,
            columns,
            (q, k, v),
            logits.masked_fill((ahead < -left) | (ahead > right), -torch.inf),
        )


def _stats_of(stats, index, rows, logits):
    return stats[rows].transpose(0, 1) if stats.dim() == 3 else stats[index, :, : logits.size(1)]
