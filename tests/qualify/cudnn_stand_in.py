"""A CPU stand-in for torch's cuDNN attention. It exercises our calls, not the GPU's."""

from contextlib import contextmanager

import torch

aten = torch.ops.aten


@contextmanager
def cudnn_attention(reads_output=False):
    """CPU kernels for the real operators, so that torch itself checks our arguments against their schemas.

    With `reads_output`, the backward pass depends on O beyond rowsum(dO∘O), as cuDNN's must not.
    """

    def forward(query, key, value, bias, want_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
        assert bias is None and want_lse
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, dropout, causal, scale=scale
        )
        seed, offset, nothing = torch.tensor(0), torch.tensor(0), torch.empty(0)
        lengths = query.size(2), key.size(2)
        return output, lse.contiguous()[..., None], nothing, nothing, *lengths, seed, offset, nothing

    def backward(grad, query, key, value, output, lse, *rest, scale=None):
        _, _, bias, starts_q, starts_k, max_q, max_k, dropout, causal = rest
        assert bias is starts_q is starts_k is None and (max_q, max_k) == (query.size(2), key.size(2))
        assert grad.stride() == output.stride() == query.stride()
        d_query, d_key, d_value = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, output, lse.squeeze(-1), dropout, causal, scale=scale
        )
        if reads_output:
            true_output, *_ = forward(query, key, value, None, True, dropout, causal, scale=scale)
            d_query += output - true_output
        return d_query, d_key, d_value

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CPU")
        yield
