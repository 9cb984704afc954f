"""Run a Hugging Face model one layer at a time, and compare each stage with the file that Megatron left.

Every layer runs on two inputs. Megatron's hidden states show the error of that layer alone. The Hugging Face
model's own hidden states lead to the logits that a user would get.
"""

import gc
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...families.common.architecture import Architecture
from ...hf.fp8 import block_size, stored_tensors
from ...hf.layers import layers_of
from ...hf.loading import load_weights, model_class, read_config
from ...quiet import quiet_transformers
from .experts import check_experts, check_router, following_megatron
from .stages import EMBEDDING, HEAD, LENGTH, TOLERANCE, DivergenceError, relative_errors, stage_file


@torch.no_grad()
def compare_stages(
    source: str | Path, outputs: Path, tokens: Tensor, model: Architecture
) -> tuple[Tensor, Tensor, int]:
    """Return Megatron's logits, the model's own and a count of near ties, or raise `DivergenceError`."""
    load = partial(_load_part, source, model)
    theirs = load_file(stage_file(outputs, EMBEDDING))["stream"]
    own, near_ties = _embed(load(None), tokens), 0
    _check_stream("the embedding", theirs, own)
    for index in range(model.num_layers):
        gc.collect()  # an edited model has reference cycles
        expected, place = load_file(stage_file(outputs, index)), f"layer {index} (from 0)"
        forced, own, tipped = _run_layer(load(index), index, torch.cat([theirs, own]), expected, place)
        _check_stream(place, theirs := expected["stream"], forced)
        near_ties += tipped
    gc.collect()
    forced, own = _logits(load(None), torch.cat([theirs, own])[:, -LENGTH:]).chunk(2)
    wanted = load_file(stage_file(outputs, HEAD))["logits"][..., : model.vocab_size]
    _check_stream("the final norm or the output layer", wanted, forced)
    return wanted, own, near_ties


def _check_stream(place: str, expected: Tensor, actual: Tensor) -> None:
    errors = relative_errors(expected, actual)
    if wrong := int((errors > TOLERANCE).sum()):
        raise DivergenceError(
            place,
            f"{wrong} of {errors.numel()} tokens differ, by up to {errors.max():.1e} of their size; "
            f"the limit is {TOLERANCE:.0e}",
        )


def _embed(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    streams = []
    layers_of(model)[0].register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    model.base_model(tokens, use_cache=False)
    return streams[0]


def _run_layer(
    model: PreTrainedModel, index: int, streams: Tensor, expected: dict[str, Tensor], place: str
) -> tuple[Tensor, Tensor, int]:
    layer, results, tipped = layers_of(model)[index], [], [0]
    layer.register_forward_pre_hook(lambda _, inputs: (streams, *inputs[1:]))
    layer.register_forward_hook(lambda *call: results.append(call[2]))
    with ExitStack() as undo:
        if "chosen" in expected:
            check_router(layer.mlp, expected, place)
            check_experts(layer.mlp, expected, place)
            tipped = undo.enter_context(following_megatron(layer.mlp, expected))
        model(inputs_embeds=streams, use_cache=False)
    forced, own = results[0].chunk(2)
    return forced, own, tipped[0]


def _logits(model: PreTrainedModel, streams: Tensor) -> Tensor:
    layers_of(model)[-1].register_forward_hook(lambda *_: streams)
    return model(inputs_embeds=streams, use_cache=False).logits


class _Absent(nn.Module):
    def forward(self, stream: Tensor, *unused: Any, **also_unused: Any) -> Tensor:
        return stream


def _load_part(source: str | Path, model: Architecture, layer: int | None) -> PreTrainedModel:
    """Load only this layer, or for None only what is outside the layers, through transformers' own loader."""
    whole = model_class(source)

    def build(self: Any, config: Any) -> None:
        config.tie_word_embeddings = model.tied_embeddings and layer is None
        config.vocab_size = model.vocab_size
        whole.__init__(self, config)
        layers = layers_of(self)
        for index in (index for index in range(len(layers)) if index != layer):
            layers[index] = _Absent()
        if layer is not None:
            self.set_input_embeddings(_Absent())
            self.set_output_embeddings(_Absent())

    # transformers decides by a class's name and module how its stored tensors map to its parameters.
    part: Any = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
    with quiet_transformers():  # it would list the other layers' tensors as unexpected
        config, edit = read_config(source)
        if block_size(source, config) is None:
            return load_weights(part, source, torch.float32, whole=False).eval()
        tensors = {
            name: x.read() for name, x in stored_tensors(source, config).items() if _layer_of(name) == layer
        }
        config = config if edit.is_none else whole.config_class.from_pretrained(source)
        del config.quantization_config
        return part.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32).eval()


def _layer_of(name: str) -> int | None:
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None
