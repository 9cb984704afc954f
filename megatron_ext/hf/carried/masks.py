"""Build attention masks for one block of queries at a time, so that none is T×T.

For a single query, and inside a compiled graph, the full mask is built as transformers does. That form does
not need to read a tensor's values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from ...errors import DirgeoError
from ...geometry.torch_attention import causal_mask

BLOCK_QUERIES = 512
_NO_BIAS = (
    "An edit at a value site does not support an attention bias or a per-head mask. Pass a boolean mask of "
    "shape [batch, 1, queries, keys], or a 2-D one."
)


@dataclass(frozen=True)
class Block:
    """Some queries and the keys that they can see, with the queries' own keys last."""

    queries: slice
    keys: slice | Tensor
    visible: Tensor | None
    """`[batch or 1, 1, queries, keys]`; None if a kernel's own causal mask will do."""

    def take(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query[self.queries], key[self.keys], value[self.keys]


@dataclass(eq=False)
class Mask:
    """Which keys each query sees. It travels through a model in place of the 4-D tensor."""

    queries: int
    first_own_key: int
    """Where the first query's own key is. The queries are not the last tokens of a static cache."""
    rows: Callable[[int, int], Tensor] | None = None
    """Builds the rows from `start` to `stop`; None for a plain causal mask."""
    visible: Tensor | None = None
    """The whole mask, `[batch or 1, 1, queries, keys]`, in place of `rows` and `first_own_key`."""
    own_keys: Tensor | None = None
    """Beside `visible`, where each query's own key is; None if the own keys are the last ones."""
    keys: int | None = None
    """How many keys it was made for, if that is known."""
    _seen: dict[int, tuple[int, int]] = field(default_factory=dict)

    # transformers passes on a mask of four dimensions as it is.
    ndim = 4

    def contiguous(self) -> "Mask":
        return self

    def __getitem__(self, index: Any) -> "Mask":
        """Keep the last queries, by `mask[:, :, -count:]`. Gemma 4 does so where layers share their keys."""
        parts = index if isinstance(index, tuple) else (index,)
        kept = range(self.queries)[parts[2]] if len(parts) > 2 and isinstance(parts[2], slice) else range(0)
        takes_all_else = all(isinstance(x, slice) and x == slice(None) for x in (*parts[:2], *parts[3:]))
        if not (takes_all_else and kept and kept.step == 1 and kept.stop == self.queries):
            raise DirgeoError(
                "This model slices its attention mask in a way that an edit at a value site does not support."
            )
        first, rows = kept.start, self.rows
        return Mask(
            len(kept),
            self.first_own_key + first,
            rows and (lambda start, stop: rows(first + start, first + stop)),
            None if self.visible is None else self.visible[:, :, first:],
            None if self.own_keys is None else self.own_keys[first:],
            self.keys,
        )

    def blocks(self, device: torch.device, explicit: bool = False) -> Iterator[Block]:
        """Yield the blocks. `explicit` asks for a `visible` tensor even where a kernel would need none."""
        if self.visible is not None:
            yield self._whole_block(self.visible.to(device))
        elif self.rows is None and not explicit and (self.first_own_key == 0 or self.queries == 1):
            yield Block(slice(None), slice(self.first_own_key + self.queries), None)
        else:
            for start in range(0, self.queries, BLOCK_QUERIES):
                yield self._block(start, min(start + BLOCK_QUERIES, self.queries), device)

    def _whole_block(self, visible: Tensor) -> Block:
        """Hide each query's own key where it is, and show a copy of it at the end."""
        if self.own_keys is None:
            return Block(slice(None), slice(None), visible)
        keys, own_keys = (
            torch.arange(visible.size(-1), device=visible.device),
            self.own_keys.to(visible.device),
        )
        is_own = keys == own_keys[:, None]
        copies = torch.diag_embed((visible & is_own).any(-1))
        return Block(slice(None), torch.cat([keys, own_keys]), torch.cat([visible & ~is_own, copies], -1))

    def _block(self, start: int, stop: int, device: torch.device) -> Block:
        own_start, own_stop = self.first_own_key + start, self.first_own_key + stop
        if self.rows is None:
            visible = causal_mask(stop - start, own_stop, device)
            return Block(slice(start, stop), slice(own_stop), visible[None, None])
        visible = self.rows(start, stop).to(device)
        if start not in self._seen:  # reading it waits for the device, so only the first layer does
            seen = visible.any(2).flatten(0, 1).any(0)
            seen[own_start:own_stop] = True
            self._seen[start] = tuple(seen.nonzero()[[0, -1], 0].tolist())
        first, last = self._seen[start]
        keys: slice | Tensor = slice(first, own_stop)
        if last >= own_stop:  # a token sees later ones, as in an image; the order of keys changes nothing
            keys = torch.arange(first, last + 1, device=device).roll(last + 1 - own_stop)
        return Block(slice(start, stop), keys, visible[..., keys])


def describe_mask(
    q_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    **options: Any,
) -> Mask:
    """Replace `sdpa_mask`, which transformers calls once in each forward pass."""
    if torch.jit.is_tracing():
        raise DirgeoError(
            "torch.jit.trace does not support an edit at a value site: the traced model would be correct "
            "for only one sequence length and one attention mask. Use torch.export, or torch.onnx.export "
            "with dynamo=True."
        )
    if isinstance(attention_mask, Mask):  # `generate` makes it ahead of the pass for a static cache
        return attention_mask
    options.update(kv_offset=kv_offset, attention_mask=attention_mask, allow_is_bidirectional_skip=False)
    is_whole = q_length == 1 or torch.compiler.is_compiling()
    # An exported graph must serve every length, so it can have no loop over blocks.
    if is_whole and (
        isinstance(q_offset, Tensor) or not allow_is_causal_skip or torch.compiler.is_exporting()
    ):
        return _whole_mask(q_length, q_offset, options)
    position = (
        int(q_offset) if isinstance(q_offset, Tensor) else q_offset
    )  # a cache changes its tensor in place
    end = position + q_length
    unpadded = attention_mask is None or (
        not torch.compiler.is_compiling()
        and attention_mask.size(1) >= end
        and bool(attention_mask[:, :end].all())
    )
    # `local_size` may be the size of a chunk, and a full cache is already past the start of that chunk.
    if allow_is_causal_skip and unpadded and (local_size is None or end <= local_size):
        return Mask(q_length, position - kv_offset, keys=options["kv_length"])
    if is_whole:
        return _whole_mask(q_length, position, options)
    return Mask(
        q_length, position - kv_offset, partial(_built_rows, position, options), keys=options["kv_length"]
    )


def _whole_mask(queries: int, position: int | Tensor, options: dict[str, Any]) -> Mask:
    visible, first = _built_rows(position, options, 0, queries), position - options["kv_offset"]
    if not isinstance(first, Tensor) and first + queries == visible.size(-1):
        return Mask(queries, 0, visible=visible, keys=visible.size(-1))
    own_keys = torch.arange(queries, device=visible.device) + first
    return Mask(queries, 0, visible=visible, own_keys=own_keys, keys=visible.size(-1))


def paged_mask(given: Tensor) -> Mask:
    """Read the mask of continuous batching, in which a query's own key is the last one that it sees."""
    visible = given == 0 if given.is_floating_point() else given
    own_keys = (visible[0, 0] * torch.arange(visible.size(-1), device=visible.device)).amax(-1)
    return Mask(len(own_keys), 0, visible=visible, own_keys=own_keys)


def as_mask(given: Mask | Tensor | None, queries: int, keys: int) -> Mask:
    """Return `given` as a `Mask`. For a caller's own 4-D mask, the queries must be the last tokens."""
    if isinstance(given, Mask):
        return given if torch.compiler.is_compiling() or given.keys in (None, keys) else _resized(given, keys)
    if given is None and torch.compiler.is_exporting():
        return Mask(queries, 0, visible=causal_mask(queries, keys, torch.device("cpu"))[None, None])
    if given is None:
        return Mask(queries, keys - queries)
    visible = given == 0 if given.is_floating_point() else given.bool()
    is_mask = (visible | (given <= -1e3)).all() if given.is_floating_point() else None
    is_compiling = torch.compiler.is_compiling()
    if given.size(1) != 1 or not (is_mask is None or is_compiling or is_mask):
        raise DirgeoError(_NO_BIAS)
    visible = visible[..., :keys].expand(-1, -1, queries, -1)
    if not is_compiling:
        return Mask(queries, keys - queries, lambda start, stop: visible[:, :, start:stop])
    if is_mask is not None:
        torch._assert_async(is_mask, _NO_BIAS)
    return Mask(queries, 0, visible=visible)


def _resized(mask: Mask, keys: int) -> Mask:
    """Fix the mask of a later pipeline stage, which transformers sizes by the empty cache of layer 0."""
    if mask.queries > 1 or mask.rows is not None or mask.visible is not None:
        raise DirgeoError(
            f"transformers made a mask for {mask.keys} keys, but this layer has {keys}. With pipeline "
            "parallelism, generate from prompts without padding, or pass use_cache=False."
        )
    return Mask(1, keys - 1)


def _built_rows(position: int | Tensor, options: dict[str, Any], start: int, stop: int) -> Tensor:
    return sdpa_mask(q_length=stop - start, q_offset=position + start, allow_is_causal_skip=False, **options)
