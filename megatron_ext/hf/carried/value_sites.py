"""Compute attention under a value edit, on tensors of `[sequence, batch, heads, dim]`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...errors import DirgeoError
from ...geometry.attention import edited_attention, own
from ...geometry.edit import DROP_DIAGONAL, VALUE_EXCLUDE_SELF, VALUE_FULL, Edit
from ...geometry.functional import edit_value
from ...geometry.projection import Projection
from ...geometry.torch_attention import by_head, plain_attention, torch_kernel
from ...geometry.torch_passes import edit_groups, narrow, widen
from .masks import Mask


@dataclass(frozen=True)
class Softmax:
    """How a layer turns its queries and keys into weights."""

    scale: float
    cap: float | None = None
    """The bound that softcapping gives the logits."""
    sinks: Tensor | None = None
    """For each head, the logit of a key that has no value."""

    @property
    def has_kernel(self) -> bool:
        return self.cap is None

    def of_heads(self, heads: list[int]) -> "Softmax":
        return self if self.sinks is None else replace(self, sinks=self.sinks[heads])

    def weights(self, query: Tensor, key: Tensor, visible: Tensor) -> Tensor:
        """`[batch, heads, queries, keys]`, in fp32 or better. A query that sees nothing gets zeros."""
        with torch.autocast(query.device.type, enabled=False):
            logits = self.scale * torch.einsum("tbhd,sbhd->bhts", widen(query), widen(by_head(key, query)))
        if self.cap is not None:
            logits = self.cap * (logits / self.cap).tanh()
        logits = logits.masked_fill(~visible, torch.finfo(logits.dtype).min)
        if self.sinks is None:
            return logits.softmax(-1) * visible
        sinks = self.sinks.to(logits.dtype).view(-1, 1, 1).expand(*logits.shape[:-1], 1)
        return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1] * visible


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, softmax: Softmax, dropout: float, edit: Edit | None
) -> Tensor:
    """Compute attention, and edit only the heads that `edit` chooses. No head is computed twice."""
    count = query.size(2)
    chosen = edit.head_indices(count) if edit else ()
    if len(chosen) in (0, count):
        return _attend_alike(query, key, value, mask, softmax, dropout, edit)
    output = query.new_empty(*query.shape[:-1], value.size(-1))
    for heads, their_edit in (list(chosen), edit), (sorted(set(range(count)) - set(chosen)), None):
        groups = [head * key.size(2) // count for head in heads]
        tensors = query[:, :, heads], key[:, :, groups], value[:, :, groups]
        output[:, :, heads] = _attend_alike(*tensors, mask, softmax.of_heads(heads), dropout, their_edit)
    return output


def can_decode(query: Tensor, key: Tensor, value: Tensor, mask: Mask, edit: Edit) -> bool:
    return (
        query.size(2) == 1
        and not (torch.is_grad_enabled() or edit.is_for_analysis_only)
        and mask.rows is None
        and (mask.visible is not None or mask.first_own_key + 1 == key.size(2))
        and query.dtype == key.dtype == value.dtype
        # Exclude-self forms its one row of weights, which must not be rounded to 16 bits.
        and (
            VALUE_FULL in edit.sites
            or (query.element_size() > 2 and not torch.is_autocast_enabled(query.device.type))
        )
    )


def decode(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, edit: Edit, projection: Projection
) -> Tensor:
    """Attend from one new token in few operations, since their number sets the cost.

    Tensors stay as transformers has them, `[batch, heads, tokens, dim]`, and the result is
    `[batch, 1, heads, dim]`. The query heads of a group are treated as tokens, so that the kernel reads
    the group's keys and values once.
    """
    batch, heads, _, dim = query.shape
    grouped = query.reshape(batch, key.size(1), -1, dim)
    own = slice(-1, None) if mask.own_keys is None else mask.own_keys
    if VALUE_FULL in edit.sites:
        weight = None
        output = torch.nn.functional.scaled_dot_product_attention(
            grouped, key, value, mask.visible, scale=scale
        )
    else:
        logits = (grouped @ key.mT).mul_(scale)
        if mask.visible is not None:
            logits = logits.where(mask.visible, torch.finfo(logits.dtype).min)
        weights = logits.softmax(-1)
        output, weight = weights @ value, weights[..., own]
    edited = edit_groups(widen(output), widen(value[:, :, own]), weight, projection)[0]
    return narrow(edited, output).reshape(batch, 1, heads, -1)


def _attend_alike(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, softmax: Softmax, dropout: float, edit: Edit | None
) -> Tensor:
    site = edit and edit.value_site
    projection = Projection.of(edit) if edit else Projection()
    # Neither a kernel's dropout nor an unknown device's kernel reports what happened to the diagonal. ONNX
    # has no operator that returns the log-sum-exp.
    hides_diagonal = dropout > 0 or query.device.type not in ("cpu", "cuda") or torch.compiler.is_exporting()
    needs_lse = site == VALUE_EXCLUDE_SELF or softmax.sinks is not None
    unfused = not softmax.has_kernel or (needs_lse and hides_diagonal)
    outputs, scale, edits_value = [], softmax.scale, site in (VALUE_FULL, VALUE_EXCLUDE_SELF)
    for block in mask.blocks(query.device, explicit=unfused or site == DROP_DIAGONAL):
        (q, k, v), visible = block.take(query, key, value), block.visible
        if visible is not None and site == DROP_DIAGONAL:
            visible = _without_diagonal(visible)
        if visible is not None and unfused:
            weights = torch.nn.functional.dropout(softmax.weights(q, k, visible), dropout, dropout > 0)
            output, self_weight = weighted(weights.to(v.dtype), by_head(v, q))
            if edits_value:
                mine = by_head(own(v, q), q)
                kept = self_weight.unsqueeze(-1) * mine if site == VALUE_EXCLUDE_SELF else 0
                output = kept + edit_value(output - kept, mine, projection)
        elif needs_lse:
            kernel, its_projection = torch_kernel(q, k, scale, visible), projection if edits_value else None
            output = edited_attention(
                q, k, v, kernel, its_projection, site == VALUE_EXCLUDE_SELF, sinks=softmax.sinks
            )
        elif site == VALUE_FULL:
            output = edit_value(plain_attention(q, k, v, visible, scale, dropout), own(v, q), projection)
        else:
            output = plain_attention(q, k, v, visible, scale, dropout)
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def weighted(weights: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return attention's output and each token's weight on itself. `value` has a head for each query head."""
    return torch.einsum("bhts,sbhd->tbhd", weights, value), _diagonal(weights).permute(2, 0, 1)


def _without_diagonal(visible: Tensor) -> Tensor:
    """Hide each token's own key, unless that is the only key that the token sees."""
    if torch.compiler.is_exporting():
        raise DirgeoError(
            "drop-diagonal is only for analysis, so torch.export and ONNX cannot export it. Run the model "
            "in transformers."
        )
    others = visible.clone()
    _diagonal(others).fill_(False)
    # Bytes, because a CPU takes many times longer over `any` of booleans.
    _diagonal(others).copy_(_diagonal(visible) & (others.view(torch.uint8).amax(-1) == 0))
    return others


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(matrix.size(-1) - matrix.size(-2), -2, -1)
