"""CPU stand-ins for CUDA graphs and for torch's cuDNN attention. They exercise our calls, not the GPU's."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the recorded operators on the same memory, and runs no Python of ours."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            if not operator.is_view:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)


def cuda_graphs():
    streams = {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream")}
    streams["stream"].return_value.__exit__.return_value = False
    return mock.patch.multiple(
        torch.cuda, CUDAGraph=RecordedGraph, graph=lambda graph, stream: graph, **streams
    )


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
