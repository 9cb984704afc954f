"""Measure the loss with one head of one layer edited at a time, and then with all but the worst heads."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from ...geometry.edit import NONE, Edit
from ...hf.apply import install, install_by_layer
from ...hf.carried.interface import set_until
from ...hf.layers import layers_of, points_of
from ..passes import Perplexity, TextPasses
from .measure import Journal, measure_sweep

type Head = tuple[int, int]
"""A layer, and a query head in it."""

SHARES_LEFT_OUT = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75)


@dataclass(frozen=True)
class HeadMap:
    edit: Edit
    """The edit of all mapped heads at once."""
    unedited: Perplexity
    alone: dict[Head, Perplexity]

    def change(self, head: Head) -> float:
        """Return how much the loss rises when only this head is edited."""
        loss = self.alone[head].loss
        return math.inf if loss is None or self.unedited.loss is None else loss - self.unedited.loss

    def worst_first(self) -> list[Head]:
        return sorted(self.alone, key=self.change, reverse=True)


def map_heads(model: PreTrainedModel, passes: TextPasses, edit: Edit, journal: Journal) -> HeadMap:
    """Edit each of `edit`'s heads alone. The layers below a head are unchanged, so they run only once."""
    unedited = measure_sweep(model, passes, [Edit(NONE)], journal)[Edit(NONE)]
    config, points = model.config.get_text_config(), points_of(model)
    layers = [x for x in edit.layer_indices(config.num_hidden_layers) if points.acts_in(edit.sites[0], x)]
    heads = edit.head_indices(config.num_attention_heads)
    edits = {
        (layer, head): replace(edit, layers=str(layer), heads=str(head)) for layer in layers for head in heads
    }
    quiet, done = replace(passes, progress=lambda stage, fraction: None), 0
    for layer in layers:
        pending = [edits[layer, head] for head in heads if edits[layer, head] not in journal.losses]
        done += len(heads) - len(pending)
        with _skipping_below(layer if len(pending) > 2 else 0, model, quiet):
            for single in pending:
                passes.progress("Each head alone", done / len(edits))
                with install(model, single):
                    journal.record(single, quiet.perplexity(model).loss)
                done += 1
    passes.progress("Each head alone", 1)
    alone = {head: Perplexity.of(journal.losses[single], passes.text) for head, single in edits.items()}
    return HeadMap(edit, unedited, alone)


def without_worst_heads(model: PreTrainedModel, passes: TextPasses, found: HeadMap) -> dict[int, Perplexity]:
    """Edit all heads together except the worst N, for several N. The last entry is the unedited model."""
    ranked = found.worst_first()
    counts = sorted({math.ceil(share * len(ranked)) for share in SHARES_LEFT_OUT} | {len(ranked)})
    results = {}
    for count in counts:
        with install_by_layer(model, _by_layer(found.edit, ranked[count:])):
            results[count] = passes.perplexity(model, f"All heads but the worst {count}")
    return results


def _by_layer(edit: Edit, heads: Sequence[Head]) -> dict[int, Edit]:
    return {
        layer: replace(edit, layers=str(layer), heads=",".join(str(head) for _, head in its_heads))
        for layer, its_heads in groupby(sorted(heads), key=lambda head: head[0])
    }


class _Reached(Exception):
    """Ends a pass once it has come as far as was needed."""


@contextmanager
def _skipping_below(layer: int, model: PreTrainedModel, passes: TextPasses) -> Iterator[None]:
    """Skip the layers below `layer`, by replaying their stored output for each batch of the text.

    Some layers also pass on keys and values, as in Gemma 4. If skipping changes a result, all layers run.
    """
    with ExitStack() as undo:
        if below := list(layers_of(model)[:layer]):
            first = next(passes.text.batches(passes.batch_size, model.device)).inputs[:1]
            expected, outputs = _logits(model, first), _outputs_of(below[-1], model, passes, first)
            _replay(outputs, below, model, undo)
            try:
                is_same = torch.allclose(_logits(model, first), expected, rtol=0, atol=1e-5)
            except Exception:  # the model's own code needs state that the skipped layers would have set
                is_same = False
            if not is_same:
                undo.close()
        yield


@torch.no_grad()
def _logits(model: PreTrainedModel, inputs: Tensor) -> Tensor:
    return model(input_ids=inputs, use_cache=False).logits


def _outputs_of(
    layer: nn.Module, model: PreTrainedModel, passes: TextPasses, first: Tensor
) -> dict[object, Any]:
    """Return the layer's output for each batch and for `first`. They are kept in CPU memory."""
    outputs: dict[object, Any] = {}

    def keep(module: nn.Module, args: object, output: object) -> None:
        outputs[_key(inputs)] = tree_map_only(Tensor, Tensor.cpu, output)
        raise _Reached

    with layer.register_forward_hook(keep):
        for inputs in (first, *(batch.inputs for batch in passes.batches(model, ""))):
            with suppress(_Reached):
                _logits(model, inputs)
    return outputs


def _replay(
    outputs: dict[object, Any], layers: list[nn.Module], model: PreTrainedModel, undo: ExitStack
) -> None:
    current: list[Any] = [None]

    def look_up(module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        stored = outputs[_key(kwargs["input_ids"])]
        current[0] = tree_map_only(Tensor, lambda x: x.to(model.device, copy=True), stored)

    undo.enter_context(model.register_forward_pre_hook(look_up, with_kwargs=True))
    for layer in layers:
        set_until(undo, layer, "forward", lambda *args, **kwargs: current[0])


def _key(inputs: Tensor) -> object:
    return inputs.shape, inputs.cpu().numpy().tobytes()
