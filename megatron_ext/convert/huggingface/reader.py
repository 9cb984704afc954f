"""Read a Hugging Face model's weights one at a time, from files that are mapped and not loaded."""

import re
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ...errors import DirgeoError
from ...families.common.architecture import Architecture
from ...families.common.family import ConvertibleFamily
from ...families.common.mlp import ExpertMLP
from ...families.common.weights import Weight
from ...hf.fp8 import StoredTensor, stored_tensors
from ...hf.model_files import of_prediction_layers, refuse_unread
from ..megatron.shard_reader import DTYPES

# As transformers 5 holds a mixture in memory, whatever its family's files call these.
_FUSED = re.compile(r"(.*\.\d+\.)\w+\.experts\.(gate_up|down)_proj")
_VISION, _TEXT = "model.visual.", "language_model."  # the two parts of Qwen3.5


class FamilyReader:
    """Reads a Hugging Face model's weights. The constructor checks that no tensor is missing or extra.

    Where the tensors show that the config is out of date, `model` follows the tensors, and `notes` says so.
    """

    def __init__(
        self, source: str | Path, config: Any, family: ConvertibleFamily, model: Architecture
    ) -> None:
        self.family, self.model, self.notes = family, model, list[str]()
        stored = stored_tensors(source, config)
        if config.get_text_config().model_type != family.model_type:
            stored = _in_the_familys_names(source, config.model_type, stored)
        if predicting := of_prediction_layers(stored):
            self.notes.append("The multi-token prediction layers are left out.")
        if seeing := {name for name in stored if name.startswith(_VISION)}:
            self.notes.append("The vision tower is left out. The model takes text only.")
        left_out = predicting | seeing
        self.tensors = {self._full_name(name): x for name, x in stored.items() if name not in left_out}
        if isinstance(family.mlp, ExpertMLP) and not family.mlp.stacked:
            self._split_fused_experts(family.mlp)
        embedding = f"{family.base}{family.embedding}.weight"
        self._follow_embedding(embedding)
        weights = family.weights(self.model)
        shapes = {name: shape for w in weights for name, shape in family.shapes(self.model, w).items()}
        refuse_unread(source, self.tensors.keys() - shapes.keys())
        for name, shape in shapes.items():
            tensor = self.tensors.get(name)
            if tensor is None or tensor.values.shape != shape or tensor.dtype not in DTYPES:
                found = (
                    "missing" if tensor is None else f"{tensor.dtype} of shape {tuple(tensor.values.shape)}"
                )
                raise DirgeoError(
                    f"{name} in {source} is {found}, but its config requires 16- or 32-bit floats of shape "
                    f"{shape}. Check that config.json and the weights belong together."
                )
        self.dtype = self.tensors[embedding].dtype
        if any(tensor.scales is not None for tensor in self.tensors.values()):
            self.notes.append(f"The FP8 weights are multiplied by their scales, and stored in {self.dtype}.")

    def _full_name(self, name: str) -> str:
        if name in ("lm_head.weight", output := f"{self.family.output_layer}.weight"):
            return output
        base = self.family.base  # GPT-2's own files lack it
        return base + name.removeprefix(base).removeprefix(_TEXT)

    def _split_fused_experts(self, mlp: ExpertMLP) -> None:
        for found in [found for found in map(_FUSED.fullmatch, self.tensors) if found]:
            name, layer, kind = found[0], found[1], found[2]
            if self.tensors[name].values.dim() != 3:
                continue
            fused = self.tensors.pop(name)
            for expert in range(len(fused.values)):
                names = (mlp.down if kind == "down" else mlp.up).format(expert=expert).split()
                parts = fused.expert(expert).chunks(len(names))
                self.tensors |= {f"{layer}{x}.weight": part for x, part in zip(names, parts, strict=False)}
            if router := self.tensors.pop(f"{layer}mlp.gate.weight", None):
                self.tensors[f"{layer}{mlp.router}.weight"] = router

    def _follow_embedding(self, name: str) -> None:
        """Take the vocabulary size and the tying from the tensors. config.json is often out of date there."""
        output_name = f"{self.family.output_layer}.weight"
        if self.model.tied_embeddings and (output := self.tensors.get(output_name)):
            if torch.equal(self.tensors.setdefault(name, output).read(), output.read()):
                del self.tensors[output_name]
            else:
                self.model = replace(self.model, tied_embeddings=False)
                self.notes.append(
                    "The config says tie_word_embeddings, but the output layer differs from the embedding. "
                    "They are imported as two tensors."
                )
        if name in self.tensors and (rows := len(self.tensors[name].values)) != self.model.vocab_size:
            self.notes.append(
                f"The config says vocab_size {self.model.vocab_size:,}, but the embedding has {rows:,} rows. "
                "All of them are imported."
            )
            self.model = replace(self.model, vocab_size=rows)

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return reduce(torch.promote_types, (self.tensors[name].dtype for name in weight.names))

    def name_of(self, weight: Weight) -> str:
        return weight.names[0]

    def read(self, weight: Weight) -> Tensor:
        stored = [self.tensors[name] for name in weight.names]
        if weight.module.is_stacked:
            stored = [tensor.expert(weight.module.expert or 0) for tensor in stored]
        parts = [tensor.read().to(self.dtype_of(weight)) for tensor in stored]
        return self.family.to_megatron(self.model, weight, parts)


def _in_the_familys_names(
    source: str | Path, model_type: str, stored: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Rename the tensors of a model type that runs on another family's code, by transformers' own rules."""
    for rule in get_checkpoint_conversion_mapping(model_type) or ():
        if isinstance(rule, WeightRenaming):
            stored = {rule.rename_source_key(name)[0]: tensor for name, tensor in stored.items()}
        elif fused := next(
            (x for x in stored if ".experts." not in x and rule.rename_source_key(x)[1]), None
        ):
            raise DirgeoError(
                f"{source} fuses several tensors into {fused}, which dirgeo cannot split. Load the model "
                "with AutoModelForCausalLM, and call save_pretrained(FOLDER, save_original_format=False). "
                "Then import FOLDER."
            )
    return stored
