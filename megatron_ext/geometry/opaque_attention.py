"""Apply a value edit around another library's attention, without saving a second output.

Such an attention saves its output `O` for its backward pass, and the next linear layer saves the edited
output. To keep only one of the two, we catch everything that attention saves:

    _AddOwnGrads  →  attention  →  _EditOutput

`_EditOutput` saves those tensors itself, all but `O`, so that activation offloading still sees them. Its
backward runs first. It hands them back, with a substitute for `O` made from the edited output. The backward
of `_AddOwnGrads` runs last, and adds the edit's share to attention's gradients in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from ..errors import DirgeoError
from .attention import own
from .dispatch import passes_for
from .projection import Diagonal, KernelNeeds, Passes, Projection, ValueGrads


class SelfWeights(NamedTuple):
    """How exclude-self learns each token's attention to itself."""

    read_lse: Callable[[Sequence[Tensor]], Tensor]
    """Finds `Diagonal.lse` in the tensors that attention saved."""
    scale: float


@torch.compiler.disable
def edit_around(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    projection: Projection,
    self_weights: SelfWeights | None = None,
    needs: KernelNeeds = KernelNeeds.ROW_SUMS,
    passes: Passes | None = None,
) -> Tensor:
    """`attend(query, key, value)`, edited; exclude-self if given `self_weights`, and else `value-full`.

    `attend` returns a new tensor of `[..., heads * dim]`, which may be overwritten. `needs` says what its
    backward needs, if it saves that tensor. With more keys than queries, the queries are the last tokens.
    """
    call = _Call(projection, passes or passes_for(query, key, value), needs, self_weights)
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if training:
        query, key, value = _AddOwnGrads.apply(call, query, key, value)
    else:
        call.needs = KernelNeeds.OUTPUT  # nothing would end a loan, and a sink may still get a gradient
    # Attention saves its log-sum-exp only for a backward pass, so exclude-self always asks for one.
    harvesting = self_weights is not None and not training
    try:
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() or harvesting),
            saved_tensors_hooks(call.pack, call.unpack),
        ):
            output = attend(query.detach().requires_grad_() if harvesting else query, key, value)
    finally:  # the output's graph holds `call`, so with the output in it neither would ever be freed
        caught, call.saved = call.saved, []
    by_head = (output.detach() if harvesting else output).unflatten(-1, (query.size(-2), value.size(-1)))
    return _EditOutput.apply(call, by_head, (query, key, value), caught).flatten(-2)


class _View(NamedTuple):
    """A saved tensor that is a view of attention's output, as the arguments of `as_strided`."""

    size: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Tensor) -> "_View":
        return cls(x.size(), x.stride(), int(x.storage_offset()))


@dataclass
class _Call:
    """What the three steps share. It holds tensors only while they run, since the graph holds it."""

    projection: Projection
    passes: Passes
    needs: KernelNeeds
    self_weights: SelfWeights | None
    saved: list[Tensor] = field(default_factory=list)
    """What attention saved."""
    own_grads: tuple[ValueGrads, Tensor | None, Tensor | None] | None = None
    """The edit's gradients, and the query and the key that exclude-self needs to apply them."""

    def pack(self, tensor: Tensor) -> int:
        self.saved.append(tensor)
        return len(self.saved) - 1

    def unpack(self, index: int) -> Tensor:
        return self.saved[index]


class _AddOwnGrads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *qkv: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        return qkv

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_query: Tensor, d_key: Tensor, d_value: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        (grads, query, key), call.own_grads, call.saved = call.own_grads, None, []
        totals = d_query, own(d_key, d_query), own(d_value, d_query)
        call.passes.add_own_grads(
            totals, grads, query, key, call.self_weights.scale if call.self_weights else 0
        )
        return None, d_query, d_key, d_value


class _EditOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, output: Tensor, qkv: Sequence[Tensor], theirs: list[Tensor]) -> Tensor:
        """Edit attention's output, and save the tensors that attention saved.

        Autograd does not look into `qkv`, whose gradients go through `_AddOwnGrads`, or into `theirs`.
        """
        query, key, value = qkv
        projection, value = call.projection, _own_rows(value, query)
        sharing = [_share_memory(x, output) for x in theirs]
        replaceable = output.is_contiguous() and output.nbytes == output.untyped_storage().nbytes()
        ctx.call, ctx.needs = call, call.needs if replaceable and any(sharing) else KernelNeeds.NOTHING

        diagonal, ours = None, [value]
        if call.self_weights:
            if ctx.needs is KernelNeeds.NOTHING:
                raise DirgeoError(
                    "value-exclude-self cannot correct this attention's backward pass, because that "
                    "attention does not save its output. Use value-full."
                )
            key = _own_rows(key, query)
            diagonal = Diagonal(query, key, call.self_weights.read_lse(theirs), call.self_weights.scale)
            ours += [query, key]
        lendable = diagonal is None and projection.is_removal_per_head and call.needs is KernelNeeds.ROW_SUMS
        # `.data` has a version counter of its own, and the result must not count as the input.
        result, scalars = call.passes.value_forward(
            output.data, value, projection, diagonal, lendable and replaceable
        )
        if not ctx.needs_input_grad[1]:
            return result

        ours[0] = _cheapest_to_keep(value, theirs)
        # Each tensor once, or offloading would copy it twice.
        unique: dict[int, Tensor] = {}
        ctx.ours = [_index(x, unique) for x in (result if projection.invertible else output, *ours)]
        ctx.scalars = [_index(x, unique) for x in scalars]
        ctx.theirs = [
            _View.of(x) if shares and replaceable else _index(x, unique)
            for x, shares in zip(theirs, sharing, strict=True)
        ]
        ctx.save_for_backward(*unique.values())
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        kept, value, *query_and_key = (saved[index] for index in ctx.ours)
        scalars, projection = tuple(saved[index] for index in ctx.scalars), call.projection
        grads = call.passes.value_backward(
            grad, kept, value, scalars, projection, projection.invertible, ctx.needs
        )
        call.own_grads = grads, *(query_and_key or (None, None))
        call.saved = [
            _as_saved(grads.kernel_output, x) if isinstance(x, _View) else saved[x] for x in ctx.theirs
        ]
        return None, grads.output, None, None


def _own_rows(x: Tensor, query: Tensor) -> Tensor:
    """`own`, but the very same tensor where that is all of it."""
    return x if x.size(0) == query.size(0) else own(x, query)


def _cheapest_to_keep(value: Tensor, theirs: list[Tensor]) -> Tensor:
    """The values, if possible in memory that attention keeps anyway."""
    if any(_share_memory(x, value) for x in theirs):
        return value
    for x in theirs:
        if _is_batch_first_copy(x, value):
            return x.transpose(0, 1)
    return value.contiguous()  # a view would keep the whole fused QKV alive


def _is_batch_first_copy(x: Tensor, value: Tensor) -> bool:
    """Whether autograd knows `x` as `value.transpose(0, 1).contiguous()`, as flash-attn is given it."""
    if x.grad_fn is None or x.grad_fn.name() != "CloneBackward0":
        return False
    node: Any = x.grad_fn.next_functions[0][0]
    swaps = node.name() == "TransposeBackward0" and {node._saved_dim0, node._saved_dim1} == {0, 1}
    return swaps and node.next_functions[0] == (value.grad_fn, value.output_nr)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _index(x: Tensor, unique: dict[int, Tensor]) -> int:
    unique.setdefault(id(x), x)
    return list(unique).index(id(x))


def _as_saved(substitute: Tensor, view: _View) -> Tensor:
    substitute = substitute.contiguous()  # offloading may give a tensor back with other strides
    return substitute.as_strided(view.size, view.stride, substitute.storage_offset() + view.offset)
