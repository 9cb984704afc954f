"""Import a Hugging Face model as a Megatron checkpoint."""

import shlex
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import gcd, lcm
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.guard import guard_checkpoints
from ..checkpoints.locate import RELEASE, TEXT_TRACKER
from ..checkpoints.origin import ORIGIN_KEY, Origin
from ..checkpoints.record import ARGUMENT
from ..config_file import CONFIG_FILE, config_text, split_flags
from ..errors import DirgeoError
from ..families.common.architecture import BIASES, Architecture
from ..families.common.family import ConvertibleFamily
from ..families.common.weights import Weight
from ..files import FolderKind, check_disk, check_output_folder, staged
from ..geometry.edit import VALUE_EXCLUDE_SELF, Edit
from ..hf import load_tokenizer, read_config
from ..hf.folder import has_tokenizer
from ..hf.fp8 import block_size
from ..hf.layers import implemented_as
from ..hf.loading import stored_config
from ..matching.config import architecture_of
from ..matching.megatron_flags.write import arguments_for, as_megatron_has_it, flags_for
from ..matching.tokenizer import ASSETS, HUGGING_FACE, NULL, tokens_without_rows
from .huggingface import further_training
from .huggingface.generation import origin_of
from .huggingface.reader import FamilyReader
from .huggingface.trained_as import trained_architecture
from .megatron.keys import extra_state_key, in_sections, place_to_write
from .megatron.shard_writer import ShardWriter
from .refit import Refit
from .verify.comparison import Agreement, Verifier, verifying

FLAGS_FILE = "flags.txt"
CHECKPOINT_VERSION = 3.1


@dataclass(frozen=True)
class Import:
    model: str
    output: Path
    family: str
    parameters: int
    edit: Edit
    agreement: Agreement | None
    """None if it was not verified."""
    notes: list[str]
    flags: list[str]
    """The words that make the launch script build this model and start from it."""


def import_model(
    source: str | Path,
    out: str | Path,
    *,
    verify: bool | Verifier = True,
    overwrite: bool = False,
    track: Callable[[list[Weight]], Iterable[Weight]] = iter,
) -> Import:
    """Convert a Hugging Face model into a Megatron checkpoint, as `dirgeo import` does.

    Args:
        source: a folder or a Hub name of a stock or an edited model.
        out: the folder to write. It also gets a `config.yaml` with the flags that build the model.
        verify: whether to compare the result with transformers, or a `Verifier` to share.
        overwrite: replace an earlier import, if dirgeo wrote every file in it.
        track: wraps the list of weights, to show progress.

    Raises:
        DirgeoError: if the model cannot be read, Megatron cannot compute it, the verification fails, or `out`
            cannot be written. Nothing is written then.
    """
    out = Path(out)
    earlier = FolderKind.marked_by("an earlier import", RELEASE, is_replaced=True)
    check_output_folder(out, overwrite, earlier, [source])
    whole, edit = read_config(source)
    _check_trainable(source, whole, edit)
    family, stored = architecture_of(whole, implemented_as(whole))
    config = whole.get_text_config()
    arguments_for(as_megatron_has_it(trained_architecture(config, stored)))  # refuse before any download
    reader = FamilyReader(source, whole, family, stored)
    refit, notes = _refit_for_megatron(family, reader, trained_architecture(config, reader.model))
    alias = stored_config(source)["model_type"]
    if alias != family.model_type and config is whole and edit.is_none:
        notes.append(
            f"The model type {alias} is read as {family.name}. Code in the model's folder is not run."
        )
    model = refit.model
    if edit.value_site == VALUE_EXCLUDE_SELF:
        model = replace(model, attention_dropout=0.0)  # the site trains with no other value
    tokenizer = _tokenizer(source, model, notes)
    rows = _padded_vocabulary(model)
    for_training, training_notes = further_training.arguments_from(config, model)
    notes += training_notes
    arguments = {**arguments_for(model), **for_training, "padded_vocab_size": rows}
    arguments |= _tokenizer_arguments(tokenizer, config, model.vocab_size, out.absolute() / RELEASE / ASSETS)
    flags = [*flags_for(arguments), "--pretrained-checkpoint", str(out.absolute())]
    check_disk(out, family.count_parameters(model) * reader.dtype.itemsize)

    with verifying(verify, family.count_largest_part(model)) as verifier, staged(out, overwrite) as draft:
        (folder := draft / RELEASE).mkdir(parents=True)
        writer = ShardWriter(folder)
        for weight in track(family.weights(model)):
            places = in_sections(place_to_write(model, weight), weight)
            for place, part in zip(places, refit.read(weight).split(list(places.values())), strict=True):
                writer.add_tensor(place, _padded(weight, part, rows))
            if key := extra_state_key(model, weight):
                writer.add_object(key, None)
        writer.finish(_common_state(arguments, edit, origin_of(source, family.model_type, config, tokenizer)))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder / ASSETS)
        (draft / FLAGS_FILE).write_text(shlex.join(flags) + "\n", encoding="utf-8")
        purpose = "Pass it as --config to train this model further."
        (draft / CONFIG_FILE).write_text(config_text(split_flags(flags), purpose), encoding="utf-8")
        (draft / TEXT_TRACKER).write_text(RELEASE)
        agreement = verifier.compare(folder, source, model, reader.dtype) if verifier else None
    notes += agreement.notes if agreement else []
    return Import(
        str(source), out, family.name, family.count_parameters(reader.model), edit, agreement, notes, flags
    )


def _refit_for_megatron(
    family: ConvertibleFamily, reader: FamilyReader, trained: Architecture
) -> tuple[Refit, list[str]]:
    """Restore the model as it was before export, unless tensors that the export added were trained since."""
    notes = list(reader.notes)
    if trained != reader.model and not Refit(family, reader, trained).is_lossless():
        trained = reader.model
        notes.append(
            "`dirgeo export` added placeholder tensors to this model, and they have been trained since "
            "then. So the import keeps these tensors, and writes Megatron flags for a model that includes "
            "them."
        )
    model = as_megatron_has_it(trained)
    if any(getattr(model, name) != getattr(trained, name) for name in BIASES):
        notes.append(
            "The model has biases in only some linear layers, but Megatron has one flag for all of them. "
            "The added biases start as zeros."
        )
    if model.latent_norm_epsilon != trained.latent_norm_epsilon:
        notes.append(
            "In the norms of latent attention, transformers uses an epsilon of 1e-6, but Megatron uses the "
            "model's --norm-epsilon. dirgeo scales the inputs of these norms so that both libraries give "
            "the same result."
        )
    return Refit(family, reader, model), notes


def _check_trainable(source: str | Path, config: Any, edit: Edit) -> None:
    block_size(source, config)
    if edit.is_for_analysis_only:
        raise DirgeoError(
            f"{source} has the edit {edit}, which is for analysis and cannot be trained. "
            "Import the unedited model."
        )


def _tokenizer(source: str | Path, model: Architecture, notes: list[str]) -> Any:
    try:
        tokenizer = load_tokenizer(source)
    except DirgeoError as error:
        cause = (
            str(error).partition("\n")[0].rstrip(".")
            if has_tokenizer(source)
            else f"{source} has no tokenizer"
        )
        notes.append(f"{cause}. So the Megatron flags that this import writes use NullTokenizer.")
        return None
    remedy = "Save the tokenizer that the model was trained with into the model's folder."
    notes += tokens_without_rows(tokenizer, model.vocab_size, remedy)
    return tokenizer


def _tokenizer_arguments(tokenizer: Any, config: Any, size: int, folder: Path) -> dict[str, Any]:
    if tokenizer is not None:
        return {"tokenizer_type": HUGGING_FACE, "tokenizer_model": str(folder)}
    eos = (
        next(iter(config.eos_token_id), None)
        if isinstance(config.eos_token_id, list)
        else config.eos_token_id
    )
    usable = eos is not None and eos < size
    return {"tokenizer_type": NULL, "null_tokenizer_eod_id": eos if usable else size - 1}


def _padded_vocabulary(model: Architecture) -> int:
    """Return a padded vocabulary size that suits every tensor-parallel size dividing the heads and MLP."""
    inner = model.moe_ffn_hidden_size or model.ffn_hidden_size
    multiple = lcm(128, gcd(model.num_attention_heads, inner))
    return -(-model.vocab_size // multiple) * multiple


def _padded(weight: Weight, tensor: Tensor, rows: int) -> Tensor:
    if not weight.spans_vocabulary or len(tensor) == rows:
        return tensor
    # Megatron's softmax includes the padding. Zeros there would outweigh every token of GPT-2, whose logits
    # lie near -100. The mean row gets the mean logit, which a trained model makes very unlikely.
    mean = tensor.mean(0, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.expand(rows - len(tensor), -1)])


def _common_state(arguments: dict[str, Any], edit: Edit, origin: Origin) -> dict[str, Any]:
    layout = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
    record = {ORIGIN_KEY: origin.to_dict()} | ({} if edit.is_none else {ARGUMENT: edit.to_dict()})
    saved = Namespace(**arguments, **layout, **record, no_save_optim=True, no_save_rng=True)
    guard_checkpoints(saved, None if edit.is_none else edit)
    return {"args": saved, "checkpoint_version": CHECKPOINT_VERSION, "iteration": 0}
