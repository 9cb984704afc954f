"""Make the weights of one architecture from those of another that computes the same function.

A family may have parts that the model lacks, or store a weight in another form. `matching/differences.py`
lists the cases. Each works in both directions, so that an import can undo what an export did.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import sqrt
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import DirgeoError
from ..families.common.architecture import Architecture
from ..families.common.attention import BY_PROJECTION, KV_DOWN, Q_DIRECT, Q_DOWN, Q_UP, QK_NORMS, QKV
from ..families.common.delta_net import OUTPUT_NORM
from ..families.common.family import ConvertibleFamily
from ..families.common.mlp import ROUTER_STATE, SHARED
from ..families.common.weights import Weight

type Step = Callable[[Weight, Tensor], Tensor]

_SAME_TENSOR = {Q_DIRECT: Q_UP, Q_UP: Q_DIRECT}


class WeightSource(Protocol):
    """Gives the weights of `model`, as Megatron lays them out."""

    model: Architecture
    dtype: torch.dtype
    """The dtype of the embedding, and of nearly all other weights."""

    def dtype_of(self, weight: Weight) -> torch.dtype: ...

    def name_of(self, weight: Weight) -> str: ...

    def read(self, weight: Weight) -> Tensor: ...


class Refit:
    """A `WeightSource` of `model`, which makes each weight from `source` when it is asked for.

    Weights are rounded to `dtype`, except those that `source` holds in a wider type than its others.
    """

    def __init__(
        self,
        family: ConvertibleFamily,
        source: WeightSource,
        model: Architecture,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.family, self.source, self.old, self.model = family, source, source.model, model
        self.dtype = dtype or source.dtype
        self._originals = {weight: weight for weight in family.weights(self.old)}
        # A checkpoint stacks its layers, so that they must all have one dtype.
        self._stored: dict[tuple[str, str], torch.dtype] = {}
        for weight in self._originals:
            key = weight.module.name, weight.kind
            self._stored[key] = torch.promote_types(
                self._stored.get(key, source.dtype), source.dtype_of(weight)
            )

    def dtype_of(self, weight: Weight) -> torch.dtype:
        """Choose a type that loses nothing: a shifted or scaled weight is wider until that is undone."""
        stored = self._wide_dtype(weight)
        if self._shift(weight) or self._latent_scale(weight) != 1:
            wider = torch.float64 if self.dtype == torch.float32 else torch.float32
            return self.source.dtype if stored else wider
        return torch.float32 if weight.kind in ROUTER_STATE else stored or self.dtype

    def name_of(self, weight: Weight) -> str:
        original = self._original(weight)
        return self.source.name_of(original) if original else weight.names[0]

    def read(self, weight: Weight) -> Tensor:
        if (original := self._original(weight)) is None:
            fill = torch.eye if weight.module.name == Q_DOWN else torch.zeros
            tensor = fill(*weight.shape, dtype=self.dtype)
        elif self._wide_dtype(weight) or weight.kind in ROUTER_STATE:
            tensor = self.source.read(original)
        else:
            tensor = self.source.read(original).to(self.dtype)
        for step in self._steps(weight):
            tensor = step(weight, tensor)
        tensor = tensor.to(self.dtype_of(weight))
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            is_rounded = original and self.source.read(original).isfinite().all()
            raise DirgeoError(
                f"{self.name_of(weight)} has values that are not finite in {dtype_name(self.dtype)}. "
                + (
                    "Choose a wider --dtype."
                    if is_rounded
                    else "Use a checkpoint from before these values appeared."
                )
            )
        return tensor

    def is_lossless(self) -> bool:
        """Return whether the source's weights can be restored from these, as when only zeros are removed."""
        back = Refit(self.family, self, self.old)
        changed = (w for w in self._originals if back._original(w) is None or any(back._steps(w)))
        pairs = ((self.source.read(weight), back.read(weight)) for weight in changed)
        return all(torch.equal(stored, again.to(stored.dtype)) for stored, again in pairs)

    def _original(self, weight: Weight) -> Weight | None:
        twin = replace(weight, module=replace(weight.module, name=_SAME_TENSOR.get(weight.module.name, "")))
        return self._originals.get(weight) or self._originals.get(twin)

    def _wide_dtype(self, weight: Weight) -> torch.dtype | None:
        original = self._original(weight)
        stored = self._stored[original.module.name, original.kind] if original else self.source.dtype
        return None if stored == self.source.dtype else stored

    def _steps(self, weight: Weight) -> Iterator[Step]:
        name, old, new = weight.module.name, self.old, self.model
        if self._shift(weight):
            yield lambda weight, tensor: tensor.double() + self._shift(weight)
        if self._latent_scale(weight) != 1:
            yield self._scale_latent
        if self._original(weight) is None:
            return
        if name == QKV and old.num_query_groups != new.num_query_groups:
            yield self._regroup
        if old.rotary_interleaved != new.rotary_interleaved:
            if new.multi_latent_attention and name in (Q_DIRECT, Q_UP, KV_DOWN):
                yield self._pair_latent_channels
            elif not new.multi_latent_attention and name in (QKV, *QK_NORMS):
                yield self._pair_channels
        if name.startswith(f"{SHARED}.") and weight.shape != self._originals[weight].shape:
            yield _resize_mlp
        if name == f"{SHARED}.linear_fc2" and old.moe_shared_expert_gate != new.moe_shared_expert_gate:
            # A gate of zeros lets half of the output through.
            yield lambda _, tensor: tensor * (2 if new.moe_shared_expert_gate else 0.5)

    def _shift(self, weight: Weight) -> int:
        if weight.module.name == OUTPUT_NORM and weight.kind == "weight":
            return self.old.delta_net_zero_centered_gamma - self.model.delta_net_zero_centered_gamma
        is_gain = weight.is_norm and weight.kind == "weight"
        return is_gain * (self.old.layernorm_zero_centered_gamma - self.model.layernorm_zero_centered_gamma)

    def _latent_scale(self, weight: Weight) -> float:
        """Return the factor on a norm's input that compensates for a different epsilon."""
        old, new = self.old.latent_norm_epsilon, self.model.latent_norm_epsilon
        return sqrt(new / old) if old and new and weight.module.name in (Q_DOWN, KV_DOWN) else 1

    def _scale_latent(self, weight: Weight, tensor: Tensor) -> Tensor:
        # The rows after the latent make the key's rotary part, which has no norm.
        rows = self.model.kv_lora_rank if weight.module.name == KV_DOWN else len(tensor)
        return torch.cat([tensor[:rows].double() * self._latent_scale(weight), tensor[rows:].double()])

    def _regroup(self, weight: Weight, tensor: Tensor) -> Tensor:
        """Change the query groups. A new group copies the key and value that its first head had before."""
        query, *shared = BY_PROJECTION.split(self.old, tensor)
        groups = self.model.num_query_groups
        taken = torch.arange(groups) * self.old.num_query_groups // groups
        copies = (x.unflatten(0, (-1, self.model.kv_channels))[taken].flatten(0, 1) for x in shared)
        return BY_PROJECTION.join(self.model, [query, *copies])

    def _pair_channels(self, weight: Weight, tensor: Tensor) -> Tensor:
        head = self.model.kv_channels
        rotated = range(int(head * self.model.rotary_percent))
        if weight.module.name != QKV:
            return self._reordered(tensor, head, rotated)
        query, key, *others = BY_PROJECTION.split(self.model, tensor)
        paired = (self._reordered(x, head, rotated) for x in (query, key))
        return BY_PROJECTION.join(self.model, [*paired, *others])

    def _pair_latent_channels(self, weight: Weight, tensor: Tensor) -> Tensor:
        head = len(tensor) // (1 if weight.module.name == KV_DOWN else self.model.num_attention_heads)
        return self._reordered(tensor, head, range(head - self.model.qk_pos_emb_head_dim, head))

    def _reordered(self, rows: Tensor, head: int, rotated: range) -> Tensor:
        """Switch each head's rotated channels between interleaved and half-split order. No q·k changes."""
        order = torch.tensor(
            [*range(rotated.start), *rotated[::2], *rotated[1::2], *range(rotated.stop, head)]
        )
        order = order.argsort() if self.model.rotary_interleaved else order
        return rows.unflatten(0, (-1, head))[:, order].flatten(0, 1)


def _resize_mlp(weight: Weight, tensor: Tensor) -> Tensor:
    """Add hidden units of zeros to a gated MLP, or cut its last ones off."""
    if weight.module.name.endswith("fc2"):
        return pad(tensor, (0, weight.shape[1] - tensor.size(1)))
    return torch.cat([pad(half, (0, 0, 0, weight.shape[0] // 2 - len(half))) for half in tensor.chunk(2)])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
