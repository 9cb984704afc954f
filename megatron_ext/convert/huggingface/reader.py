"""Read a Hugging Face model's weights one at a time, from files that are mapped and not loaded."""

import re
import zipfile
from functools import reduce
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...errors import DirgeoError
from ...families.common.architecture import Architecture
from ...families.common.family import ConvertibleFamily
from ...families.common.weights import Weight
from ...hf.model_files import weight_files
from ..megatron.shard_reader import DTYPES

# Constants that older releases of transformers saved among the weights.
_BUFFERS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")


class FamilyReader:
    """Making one checks that the files hold the model's weights, no more and no fewer."""

    def __init__(
        self, source: str | Path, family: ConvertibleFamily, model: Architecture, prediction_layers: int = 0
    ) -> None:
        self.family, self.model = family, model
        weights = family.weights(model)
        self.tensors = {
            self._full_name(name): tensor
            for path in weight_files(source)
            if path.suffix != ".json"
            for name, tensor in _mapped(path).items()
            if tensor.numel() and not _BUFFERS.fullmatch(name)
        }
        # Multi-token prediction layers are numbered after the model's own.
        after = range(model.num_layers, model.num_layers + prediction_layers)
        starts = tuple(family.base + family.layer.format(layer=layer) for layer in after)
        self.left_out = [name for name in self.tensors if name.startswith(starts)]
        for name in self.left_out:
            del self.tensors[name]
        (embedding,) = weights[0].names
        if model.tied_embeddings:
            self._drop_tied_copy(source, embedding)
        shapes = {name: shape for w in weights for name, shape in family.shapes(model, w).items()}
        if unknown := sorted(self.tensors.keys() - shapes.keys()):
            raise DirgeoError(
                f"{source} has the tensor {unknown[0]} ({len(unknown)} unknown in all), which a "
                f"{family.name} language model does not. Merge any adapter, and save the model again."
            )
        for name, shape in shapes.items():
            tensor = self.tensors.get(name)
            if tensor is None or tensor.shape != shape or tensor.dtype not in DTYPES:
                found = "missing" if tensor is None else f"{tensor.dtype} of shape {tuple(tensor.shape)}"
                raise DirgeoError(
                    f"{name} in {source} is {found}, and its config calls for 16- or 32-bit floats of shape "
                    f"{shape}. Check that config.json and the weights belong together."
                )
        self.dtype = self.tensors[embedding].dtype

    def _full_name(self, name: str) -> str:
        if name in ("lm_head.weight", output := f"{self.family.output_layer}.weight"):
            return output
        return self.family.base + name.removeprefix(self.family.base)  # GPT-2's own files have no prefix

    def _drop_tied_copy(self, source: str | Path, embedding: str) -> None:
        output = self.tensors.pop(f"{self.family.output_layer}.weight", None)
        if output is not None and not torch.equal(self.tensors.setdefault(embedding, output), output):
            raise DirgeoError(
                f"{source} says tie_word_embeddings, but its output layer differs from its embedding. "
                "Set that key to false in config.json."
            )

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return reduce(torch.promote_types, (self.tensors[name].dtype for name in weight.names))

    def name_of(self, weight: Weight) -> str:
        return weight.names[0]

    def read(self, weight: Weight) -> Tensor:
        parts = [self.tensors[name].to(self.dtype_of(weight)) for name in weight.names]
        return self.family.to_megatron(self.model, weight, parts)


def _mapped(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # torch.load has no one error for a damaged file
        raise DirgeoError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). Fetch it again."
        ) from None
