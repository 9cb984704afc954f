"""Export a Megatron checkpoint as a Hugging Face model."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..errors import DirgeoError
from ..families.common.architecture import Architecture
from ..families.common.family import ConvertibleFamily
from ..families.common.weights import Weight
from ..files import MODEL, check_disk, check_output_folder, staged
from ..geometry.edit import Edit
from ..hf import attach_edit
from ..hf.modeling_dirgeo import stock_names
from .huggingface.card import model_card
from .huggingface.config import choose_family, config_entries
from .huggingface.tokenizer import find_tokenizer, is_replaced, real_vocabulary, special_ids
from .huggingface.writer import write_safetensors
from .megatron.architecture import architecture_from, check_settings, saved_settings
from .megatron.checkpoint import Checkpoint, find_iteration
from .megatron.shard_reader import ShardReader, embedding_entry
from .verify.comparison import Agreement, Verifier, verifying


@dataclass(frozen=True)
class Export:
    checkpoint: Path
    output: Path
    family: str
    parameters: int
    dtype: str
    edit: Edit
    agreement: Agreement | None
    """None if it was not verified."""
    notes: list[str]


def export_checkpoint(
    checkpoint: str | Path,
    out: str | Path,
    *,
    iteration: int | None = None,
    dtype: torch.dtype | None = None,
    tokenizer: str | None = None,
    verify: bool | Verifier = True,
    ignore_settings: Collection[str] = (),
    overwrite: bool = False,
    track: Callable[[list[Weight]], Iterable[Weight]] = iter,
) -> Export:
    """Export a Megatron checkpoint to the folder `out`. The options are those of `dirgeo export`.

    Exports that are given the same `Verifier` share its import of Megatron. `track` can show progress.
    """
    out = Path(out)
    check_output_folder(out, overwrite, MODEL, [checkpoint])
    saved = Checkpoint.read(find_iteration(Path(checkpoint), iteration))
    settings = saved_settings(saved)
    notes = check_settings(saved, settings, ignore_settings)
    embedding = embedding_entry(saved)
    found_tokenizer = find_tokenizer(saved, tokenizer)
    vocab_size, vocabulary_notes = real_vocabulary(saved.arguments, found_tokenizer, embedding.size[0])
    trained = architecture_from(settings, vocab_size)
    family, model = _family_for(trained, found_tokenizer if saved.edit.is_none else None, notes)
    reader = ShardReader(
        saved, trained, family.weights(trained), skip_mtp=bool(settings.get("mtp_num_layers"))
    )
    tensors = _Tensors(reader, settings, family, model, dtype or embedding.properties.dtype)
    notes += vocabulary_notes + tensors.notes()
    if found_tokenizer is None:
        notes.append("The export has no tokenizer, so it takes token ids only. --tokenizer adds one.")
    plan, parameters = tensors.plan(), family.count_parameters(model)
    check_disk(out, sum(planned.nbytes for planned in plan.values()))

    with verifying(verify, parameters) as verifier, staged(out, overwrite) as draft:
        draft.mkdir()
        _write_configs(draft, family, model, tensors.dtype, special_ids(saved.arguments, found_tokenizer))
        if found_tokenizer is not None:
            found_tokenizer.save_pretrained(draft)
        write_safetensors(draft, plan, tensors.stream(track))
        attach_edit(draft, saved.edit)
        agreement = (
            verifier.compare(saved.folder, draft, model, tensors.dtype, ignore_settings) if verifier else None
        )
        notes += agreement.notes if agreement else []
        card = model_card(family.name, parameters, saved.iteration, saved.edit, agreement, notes)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return Export(
        saved.folder, out, family.name, parameters, _name(tensors.dtype), saved.edit, agreement, notes
    )


def _family_for(
    trained: Architecture, tokenizer: Any, notes: list[str]
) -> tuple[ConvertibleFamily, Architecture]:
    """Only a stock export needs to pass its tokenizer: an edited one has a model type of its own."""
    family, model = choose_family(trained)
    if tokenizer is None or not is_replaced(tokenizer, family.model_type):
        return family, model
    cause = f"transformers would load this tokenizer with {family.name}'s own rules"
    try:
        family, model = choose_family(trained, avoid=family)
    except DirgeoError:
        raise DirgeoError(
            f"In the export, {cause}. Pass --tokenizer none, and load it from where it is."
        ) from None
    notes.append(f"Exported as {family.name}, which computes the same, because {cause}.")
    return family, model


@dataclass(frozen=True)
class _Tensors:
    """The export's tensors, made one weight at a time."""

    reader: ShardReader
    settings: Mapping[str, Any]
    family: ConvertibleFamily
    model: Architecture
    dtype: torch.dtype

    def notes(self) -> list[str]:
        notes = []
        if len(self.family.weights(self.model)) > len(self.reader.places):
            notes.append(f"{self.family.name} has biases that the checkpoint does not. They are zeros.")
        if self._repeats_groups():
            notes.append(
                f"{self.family.name} has no grouped queries, so each head has a copy of its key and value."
            )
        if self.settings.get("mtp_num_layers"):
            notes.append("The multi-token prediction layers are left out. The next token does not use them.")
        return notes

    def plan(self) -> dict[str, Tensor]:
        return {
            name: torch.empty(shape, dtype=self._dtype_of(weight), device="meta")
            for weight in self.family.weights(self.model)
            for name, shape in self.family.shapes(self.model, weight).items()
        }

    def stream(self, track: Callable[[list[Weight]], Iterable[Weight]]) -> Iterator[tuple[str, Tensor]]:
        for weight in track(self.family.weights(self.model)):
            yield from self.family.from_megatron(self.model, weight, self._read(weight)).items()

    def _read(self, weight: Weight) -> Tensor:
        if weight not in self.reader.places:
            return torch.zeros(weight.shape, dtype=self.dtype)
        tensor = self.reader.read(weight).to(self.dtype)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise DirgeoError(
                f"{self.reader.places[weight][0].key} has values that are not finite in {_name(self.dtype)}. "
                "Choose a wider --dtype or, if the run diverged, an earlier --iteration."
            )
        if self._is_zero_centred(weight):
            tensor = tensor.float() + 1  # in 16 bits, the sum would lose most of what was learnt
        if self._repeats_groups():
            tensor = self.family.attention.ungrouped(self.reader.model, weight, tensor)
        if self.settings.get("rotary_interleaved") and self.model.position_embedding_type == "rope":
            tensor = self.family.attention.deinterleaved(self.model, weight, tensor)
        return tensor

    def _dtype_of(self, weight: Weight) -> torch.dtype:
        return torch.float32 if self._is_zero_centred(weight) else self.dtype

    def _repeats_groups(self) -> bool:
        return self.model.num_query_groups != self.reader.model.num_query_groups

    def _is_zero_centred(self, weight: Weight) -> bool:
        is_gain = weight.is_norm and weight.kind == "weight"
        return is_gain and bool(self.settings.get("layernorm_zero_centered_gamma"))


def _write_configs(
    folder: Path,
    family: ConvertibleFamily,
    model: Architecture,
    dtype: torch.dtype,
    ids: Mapping[str, int | None],
) -> None:
    eos, pad = ids["eos_token_id"], ids["pad_token_id"]
    config = {
        **config_entries(family, model),
        **ids,
        # The config's padding token gets no gradient in fine-tuning, which must not happen to the end token.
        "pad_token_id": None if pad == eos else pad,
        "architectures": [stock_names(family.model_type)["AutoModelForCausalLM"]],
        "dtype": _name(dtype),
        "transformers_version": transformers.__version__,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    transformers.GenerationConfig(**{**ids, "pad_token_id": eos if pad is None else pad}).save_pretrained(
        folder
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
