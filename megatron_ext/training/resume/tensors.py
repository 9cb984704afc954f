"""Compare the tensors that a run asks for with those that its checkpoint has, before any is read.

Megatron would stop at the first missing tensor with a list of every key, and would silently drop extra
tensors.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from ...checkpoints.metadata import read_index
from ...errors import DirgeoError
from ...settings.definition import Part
from .changes import CHANGE, TENSORS, Changes

type Shape = tuple[int, ...]
type State = dict[str, Any]

_MODEL_SECTION = re.compile(r"model\d*")
_OPTIMIZER_KEY = re.compile(r"(chained_\d+\.)*optimizer\b")
_PREDICTION_LAYERS = "mtp."
_EXAMPLES = 2


@dataclass
class Comparison:
    """What one rank has found, or all ranks together."""

    used: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)
    reshaped: set[str] = field(default_factory=set)
    fresh: set[str] = field(default_factory=set)
    """Missing, and left at their initial values."""
    of_optimizer: set[str] = field(default_factory=set)
    """Missing or of another shape."""

    def add(self, key: str, shape: Shape | None, stored: Mapping[str, Shape]) -> None:
        """Compare one tensor. `shape` is None if Megatron pads or cuts it, as it does the embedding."""
        self.used.add(key)
        if key not in stored:
            (self.fresh if key.startswith(_PREDICTION_LAYERS) else self.missing).add(key)
        elif shape not in (None, stored[key]):
            self.reshaped.add(f"{key} ({_size(stored[key])} saved, {_size(shape or ())} here)")

    def on_all_ranks(self) -> "Comparison":
        """Merge the findings of all ranks. Each stage sees only its layers, but all must stop together."""
        ranks: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(ranks, self)
        return Comparison(**{name: set().union(*(vars(x)[name] for x in ranks)) for name in vars(self)})


def compare_request(request: State, folder: Path) -> Comparison:
    """Compare a request for a torch_dist checkpoint, and remove the missing tensors from the request."""
    entries = read_index(folder).state_dict_metadata
    stored = {key: tuple(x.size) for key, x in entries.items() if isinstance(x, TensorStorageMetadata)}
    found = Comparison()
    if torch.distributed.get_rank() == 0:
        found.stored = {key for key in stored if not _OPTIMIZER_KEY.match(key)}

    def compared(entry: Any) -> Any:
        tensors = list(_tensors_of(entry))
        for tensor in tensors:
            found.add(tensor.key, None if tensor.allow_shape_mismatch else tuple(tensor.global_shape), stored)
        is_fresh = any(tensor.key not in stored for tensor in tensors)
        return LocalNonpersistentObject(entry.data) if is_fresh else entry

    for section in filter(_MODEL_SECTION.fullmatch, request):
        dict_list_map_inplace(compared, request[section])
    for entry in nested_values([request.get("optimizer")]):
        if isinstance(entry, ShardedObject) and entry.unique_key not in entries:
            found.of_optimizer.add(entry.key)
        for tensor in _tensors_of(entry):
            fits = stored.get(tensor.key) == tuple(tensor.global_shape)
            if not (fits or (tensor.allow_shape_mismatch and tensor.key in stored)):
                found.of_optimizer.add(tensor.key)
    return found.on_all_ranks()


def compare_state(state: State, model: list[torch.nn.Module]) -> Comparison:
    """Compare what a rank has read in --ckpt-format torch, which has no index to check in advance."""
    found = Comparison()
    for number, chunk in enumerate(model):
        section = state.get("model" if len(model) == 1 else f"model{number}", {})
        stored, own = _shapes(section), _shapes(chunk.state_dict_for_save_checkpoint())  # type: ignore[operator]
        found.stored |= stored.keys()
        for key, shape in own.items():
            found.add(key, shape, stored)
    if "optimizer" in state:  # the optimizer finds its state by position
        found.of_optimizer = found.fresh | (found.stored - found.used)
    return found.on_all_ranks()


class Allowed(NamedTuple):
    missing: bool
    """Whether the user has asked for missing tensors to be left at their initial values."""
    extra: bool
    other_optimizer: bool


def judge(found: Comparison, folder: Path, changes: Changes, allowed: Allowed) -> list[str]:
    """Refuse a checkpoint that does not fit, and otherwise return the notes to print."""
    extra = found.stored - found.used
    faults = "; ".join(
        f"{_listed(keys)} {verb}"
        for keys, verb in [
            (found.missing, "not in the checkpoint"),
            (found.reshaped, "of another shape"),
            (extra, "in the checkpoint only"),
        ]
        if keys
    )
    if found.reshaped or (found.missing and not allowed.missing) or (extra and not allowed.extra):
        changed = changes.in_words(Part.MODEL)
        cause = f"This launch has {changed}." if changed else "No flag explains it."
        remedy = "Pass the model flags that the checkpoint was saved with."
        if not found.reshaped:
            remedy += f" To drop the extra tensors and initialize the missing ones, add: {CHANGE} {TENSORS}"
        raise DirgeoError(
            f"This run's model does not match the checkpoint in {folder}: {faults}.\n{cause} {remedy}"
        )
    if found.of_optimizer and not allowed.other_optimizer:
        raise optimizer_misfit(folder, changes)
    notes = [f"as the flags ask, the model differs from the one in {folder}: {faults}"] if faults else []
    if found.fresh:
        notes.append(f"{folder} lacks these multi-token prediction layers, so they start from random weights")
    return notes


def optimizer_misfit(folder: Path, changes: Changes) -> DirgeoError:
    changed = changes.in_words(Part.MODEL, Part.OPTIMIZATION, Part.EXECUTION)
    cause = f", which has {changed}" if changed else ""
    return DirgeoError(
        f"The optimizer's state in {folder} does not fit this run{cause}.\n"
        "Pass the flags that the checkpoint was saved with. To continue from its weights only, add: "
        f"--no-load-optim {CHANGE} optimizer"
    )


def _tensors_of(entry: Any) -> Iterator[ShardedTensor]:
    """Return an entry's tensors. A factory has several, such as the two halves of a gated MLP."""
    if isinstance(entry, ShardedTensorFactory):
        empty = torch.empty(entry.data.shape, dtype=entry.data.dtype, device="meta")
        entry = replace(entry, data=empty).build()
    return (part for part in nested_values([entry]) if isinstance(part, ShardedTensor))


def _shapes(state: State) -> dict[str, Shape]:
    return {
        key: tuple(value.shape)
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and not key.endswith("_extra_state")
    }


def _size(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _listed(keys: Iterable[str]) -> str:
    names = sorted(keys)
    more = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
    return f"{', '.join(names[:_EXAMPLES])}{more} {'is' if len(names) == 1 else 'are'}"
