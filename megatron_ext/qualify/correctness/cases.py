"""Problems that span many tiles of every kernel, solved on a backend and by the dense fp64 reference.

The start-up check's problems are short, and average the error over all tokens. Here the worst token counts
too, so that one wrong row at the edge of a tile is found.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ...geometry import reference
from ...geometry.attention import AttentionKernel, edited_attention
from ...geometry.edit import VALUE_EXCLUDE_SELF, Edit
from ...geometry.functional import edit_residual
from ...geometry.opaque_attention import SelfWeights, edit_around
from ...geometry.projection import Projection
from ...geometry.torch_attention import torch_kernel
from ...precision import true_fp32
from .torch_cudnn import CudnnKernel

TORCH, TORCH_CUDNN, TRANSFORMER_ENGINE = "torch", "torch's cuDNN", "Transformer Engine"
SHAPES = {"1.4B": (16, 16, 128), "grouped": (18, 6, 64)}
"""Query heads, key-value heads and the size of a head. The second leaves some tiles partly filled."""
LENGTHS = {"cuda": 555, "cpu": 75}
"""Several of attention's tiles, and a part of one."""
BATCH = 3
TOKEN_ALLOWANCE = 4
"""The worst of many tokens has up to this many times the average rounding error."""

type Solver = Callable[..., list[Tensor]]
"""From the incoming gradient and the inputs, to the output and the inputs' gradients."""


@dataclass(frozen=True)
class Case:
    backend: str
    device: str
    dtype: torch.dtype
    edit: Edit
    shape: str = "1.4B"
    wrapped: bool = False
    """Edit torch's kernel from outside its autograd function, as Transformer Engine's is edited."""

    @property
    def is_attention(self) -> bool:
        return self.edit.is_none or self.edit.value_site is not None

    @property
    def scale(self) -> float:
        return SHAPES[self.shape][2] ** -0.5

    @property
    def exclude_self(self) -> bool:
        return self.edit.value_site == VALUE_EXCLUDE_SELF

    def inputs(self, seed: int = 0) -> list[Tensor]:
        """The incoming gradient, then q, k and v, or a residual site's update, stream and bias."""
        heads, groups, dim = SHAPES[self.shape]
        generator = torch.Generator().manual_seed(seed)

        def random(*shape: int) -> Tensor:
            return torch.randn(LENGTHS[self.device], BATCH, *shape, generator=generator)

        if not self.is_attention:
            # Random vectors are nearly perpendicular, and would hide a missing edit.
            incoming, update, stream, bias = (random(heads * dim) for _ in range(4))
            tensors = [incoming + stream, update + stream, stream, bias[0, 0]]
            return [x.to(self.device, self.dtype) for x in tensors]
        # Each token attends to itself and to a few others, whose values share a direction with its own.
        # Otherwise the edit would change little in late rows.
        key = random(groups, dim)
        query = 1.5 * random(heads, dim) + 4 * self.scale * key.repeat_interleave(heads // groups, 2)
        values = random(groups, (heads // groups + 2) * dim)
        tensors = [random(heads, dim), query, key, values + 0.6 * values[0, 0].flip(-1)]
        *separate, fused_qkv = (x.to(self.device, self.dtype) for x in tensors)
        return [*separate, fused_qkv[..., -dim:]]  # a strided value, as Megatron hands it over

    def solver(self) -> Solver:
        if not self.is_attention:
            return partial(_with_grads, self._residual)
        if self.backend == TRANSFORMER_ENGINE:
            return partial(_with_grads, self._transformer_engine())
        return partial(_with_grads, self._wrapped_attention if self.wrapped else self._attention)

    def kernel(self, query: Tensor, key: Tensor) -> AttentionKernel:
        return (
            CudnnKernel(self.scale) if self.backend == TORCH_CUDNN else torch_kernel(query, key, self.scale)
        )

    def expected(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        edit, scales = self.edit, (self.edit.parallel_scale, self.edit.perp_scale)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return reference.attention(query, key, value, self.scale, edit.value_site, *scales, edit.scope)

        def add_update(update: Tensor, stream: Tensor, bias: Tensor) -> Tensor:
            return stream + reference.edit(update + bias, stream, *scales)

        return _with_grads(attend if self.is_attention else add_update, *(x.double() for x in inputs))

    def _residual(self, update: Tensor, stream: Tensor, bias: Tensor) -> Tensor:
        return edit_residual(update, stream, Projection.of(self.edit), bias, result_is_kept=True)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        projection = None if self.edit.is_none else Projection.of(self.edit)
        return edited_attention(query, key, value, self.kernel(query, key), projection, self.exclude_self)

    def _wrapped_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        def attend(*qkv: Tensor) -> Tensor:
            return _PlainAttention.apply(self.kernel(query, key), *qkv).flatten(-2)

        weights = SelfWeights(itemgetter(0), self.scale) if self.exclude_self else None
        return edit_around(attend, query, key, value, Projection.of(self.edit), weights).view(query.shape)

    def _transformer_engine(self) -> Callable[..., Tensor]:
        from transformer_engine.pytorch import DotProductAttention

        from ...mcore.mixins import mixed
        from ...mcore.te.value_edit import TEValueEdit

        heads, groups, dim = SHAPES[self.shape]
        attention = mixed(TEValueEdit, DotProductAttention)(heads, dim, num_gqa_groups=groups)
        if not self.edit.is_none:
            attention.start_editing(Projection.of(self.edit), self.exclude_self)
        return lambda query, key, value: attention(query, key, value).view(query.shape)


class _PlainAttention(torch.autograd.Function):
    """Attention that knows nothing of an edit. It saves its log-sum-exp, its inputs and its output."""

    @staticmethod
    def forward(ctx: Any, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, lse, state = kernel.forward(query, key, value)
        output, ctx.kernel = output.contiguous(), kernel
        ctx.save_for_backward(lse, query, key, value, output, *state)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, query, key, value, output, *state = ctx.saved_tensors
        return None, *ctx.kernel.backward(grad, query, key, value, output, tuple(state))


@true_fp32()
def eager_error(case: Case) -> float:
    inputs = case.inputs()
    expected = case.expected(inputs)  # first, in case the backend overwrites an input
    return relative_error(case.solver()(*inputs), expected)


@true_fp32()
def graph_error(case: Case) -> float:
    """Capture forward and backward in a CUDA graph, and replay it on inputs that it has never seen."""
    solve, captured_inputs = case.solver(), case.inputs()
    graph, results = capture(partial(solve, *captured_inputs))
    errors = []
    for seed in (1, 2):  # the second replay detects state that the first one left behind
        inputs = case.inputs(seed)
        for captured, new in zip(captured_inputs, inputs, strict=True):
            captured.copy_(new)
        graph.replay()
        errors.append(relative_error(results, case.expected(inputs)))
    return max(errors)


def capture[Results](call: Callable[[], Results]) -> tuple[torch.cuda.CUDAGraph, Results]:
    """A CUDA graph of `call`, and the tensors that each replay writes. The inputs must be kept alive."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # compiling and planning cannot be captured
        for _ in range(2):
            call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = call()
    return graph, results


@true_fp32()
def substituted_output_error(case: Case) -> float:
    """The error of a backward pass that is given only the part of O that lies along dO.

    That keeps `rowsum(dO∘O)` and destroys the rest of O. The in-place edit and exclude-self both rely on the
    kernel not noticing.
    """
    incoming, *qkv = inputs = case.inputs()
    query, key, value = qkv
    kernel = case.kernel(query, key)
    output, _, state = kernel.forward(query, key, value)
    along = reference.edit(output.double(), incoming.double(), 1, 0).to(case.dtype).contiguous()
    grads = kernel.backward(incoming, query, key, value, along, state)
    return relative_error(grads, case.expected(inputs)[1:])


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest error of a tensor or a token. NaN counts as infinite.

    A token's error is first divided by `TOKEN_ALLOWANCE`.
    """
    errors = []
    for got, wanted in zip(results, expected, strict=True):
        got, wanted = (x.flatten(2) if x.dim() > 1 else x for x in (got, wanted))
        sizes, differences = wanted.norm(dim=-1), (got - wanted).norm(dim=-1)
        # Some tokens' true values are zero, so no token counts as smaller than the typical one.
        typical = sizes.square().mean().sqrt().clamp_min(1.0)
        errors.append(differences.square().mean().sqrt() / typical)
        errors.append((differences / sizes.maximum(typical)).max() / TOKEN_ALLOWANCE)
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())


def _with_grads(function: Callable[..., Tensor], incoming: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, incoming)]
