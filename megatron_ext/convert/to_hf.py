"""Export a Megatron checkpoint as a Hugging Face model."""

import json
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import __version__
from ..checkpoints.locate import tokens_of
from ..checkpoints.summary import summary_of
from ..errors import DirgeoError
from ..families.common.weights import Weight
from ..files import MODEL, check_disk, check_output_folder, staged
from ..geometry.edit import Edit
from ..hf import attach_edit
from ..hf.card import write_card
from ..hf.carried.modeling_dirgeo import stock_architecture
from ..hf.folder import attach_own_code
from ..matching.choice import Match, match_family
from ..matching.config import config_entries
from ..matching.patterns import edit_of_gpt
from ..matching.saved_settings import SavedSettings
from ..matching.tokenizer import ASSETS, as_trained, find_tokenizer, real_vocabulary
from ..settings.hybrids import decoder_symbols
from ..tokenizer import PROBE
from .huggingface import further_training, trained_as
from .huggingface.generation import Generation, generation_for
from .huggingface.writer import write_safetensors
from .megatron.checkpoint import Checkpoint, find_iteration
from .megatron.shard_reader import ShardReader, embedding_entry
from .refit import Refit, dtype_name
from .verify.comparison import Agreement, Verifier, verifying

TOKENIZER = "tokenizer"
"""The name by which --ignore-setting accepts a tokenizer that is not the run's."""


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
    """Export a Megatron checkpoint as a Hugging Face model, as `dirgeo export` does.

    Args:
        checkpoint: the run's `--save` folder, or one `iter_*` folder in it.
        out: the folder to write. It appears only once it is complete.
        iteration: the step to export. By default it is the step in the tracker file.
        dtype: the weights' dtype. By default it is the saved one.
        tokenizer: a folder or a Hub name, or `"none"` to export no tokenizer. By default it is the run's.
        verify: whether to compare the result with Megatron. Exports that get the same `Verifier` share one
            import of Megatron.
        ignore_settings: settings that would be refused, and that you know to be harmless.
        overwrite: replace an earlier export, if dirgeo wrote every file in it.
        track: wraps the list of weights, to show progress.

    Raises:
        DirgeoError: if the checkpoint is damaged, no family computes its model, the verification fails, or
            `out` cannot be written. Nothing is written then.
    """
    out = Path(out)
    check_output_folder(out, overwrite, MODEL, [checkpoint])
    saved = Checkpoint.read(find_iteration(Path(checkpoint), iteration))
    settings = SavedSettings(saved.arguments, saved.model_config)
    found = find_tokenizer(saved.arguments, saved.folder / ASSETS, tokenizer)
    in_training = found if tokenizer is None else _own_tokenizer(saved)
    found, tokenizer_notes = as_trained(found, saved.arguments)
    if fault := _other_ids(found, in_training, adds_unwanted_tokens=bool(tokenizer_notes)):
        if TOKENIZER not in ignore_settings:
            raise DirgeoError(
                f"{fault}, so the model would read different tokens than in training.\nExport with the run's "
                "own tokenizer or with --tokenizer none. "
                f"To keep this tokenizer, pass --ignore-setting {TOKENIZER}."
            )
        tokenizer_notes.append(f"{fault}.")
    vocab_size, vocabulary_notes = real_vocabulary(saved.arguments, found, embedding_entry(saved).size[0])
    imported_as = saved.origin.model_type if saved.origin else None
    unedited = saved.edit.is_none
    match = match_family(
        settings, vocab_size, found if unedited else None, imported_as, ignore_settings, unedited
    )
    family, model = match.family, match.held
    edit = edit_of_gpt(saved.edit, saved.arguments)
    predicts = bool(settings.merged().get("mtp_num_layers"))
    reader = ShardReader(saved, match.trained, family.weights(match.trained), skip_mtp=predicts)
    refit = Refit(family, reader, model, dtype)
    generation = generation_for(saved.arguments, found, in_training, saved.origin, saved.iteration)
    notes = [*match.notes, *vocabulary_notes, *tokenizer_notes, *generation.notes, *trained_as.notes(match)]
    if symbols := decoder_symbols(saved.arguments):
        notes.append(
            f"Each symbol of the hybrid layer pattern {symbols} is one Megatron layer. The export merges "
            "every two of them into one layer. The edit's layer numbers now count the merged layers."
        )
    if predicts:
        notes.append(
            "The multi-token prediction layers are left out. Predicting the next token does not need them."
        )
    if found is None:
        notes.append(
            "The export has no tokenizer, so it takes token ids only. To add a tokenizer, export again "
            "with --tokenizer."
        )
    weights, parameters = family.weights(model), family.count_parameters(model)
    plan = {
        name: torch.empty(shape, dtype=refit.dtype_of(weight), device="meta")
        for weight in weights
        for name, shape in family.shapes(model, weight).items()
    }
    check_disk(out, sum(planned.nbytes for planned in plan.values()))

    with verifying(verify, family.count_largest_part(model)) as verifier, staged(out, overwrite) as draft:
        draft.mkdir()
        _write_configs(draft, saved, match, settings, refit.dtype, generation)
        if found is not None:
            found.save_pretrained(draft)
        tensors = (x for w in track(weights) for x in family.from_megatron(model, w, refit.read(w)).items())
        write_safetensors(draft, plan, tensors)
        attach_own_code(draft)
        attach_edit(draft, edit)
        replace(summary_of(saved.folder), edit=edit, family=family.name).write(draft)
        agreement = (
            verifier.compare(saved.folder, draft, model, refit.dtype, ignore_settings) if verifier else None
        )
        notes += agreement.notes if agreement else []
        title, inherited = (
            f"{family.name} model with {parameters:,} parameters",
            saved.origin.card if saved.origin else {},
        )
        write_card(draft, title, _history(saved, agreement), edit, inherited, notes)
    return Export(saved.folder, out, family.name, parameters, dtype_name(refit.dtype), edit, agreement, notes)


def _history(saved: Checkpoint, agreement: Agreement | None) -> str:
    """Say for the card how the model was trained and checked."""
    start = " further" if saved.origin else ""
    if saved.iteration:
        extent = f" on {tokens:,} tokens" if (tokens := tokens_of(saved.folder)) else ""
        trained = f"The model was trained{start}{extent}, in {saved.iteration:,} steps."
    else:
        trained = "The checkpoint records no training steps."
    trained = f"{trained} {trained_as.edit_history(saved)}".rstrip()
    checked = (
        "Its logits were not compared with Megatron's."
        if agreement is None
        else f"In float32 its logits are within {agreement.difference:.1e} of Megatron's on random tokens."
    )
    return f"Exported from a Megatron-Core checkpoint by dirgeo {__version__}. {trained} {checked}"


def _own_tokenizer(saved: Checkpoint) -> Any:
    """Load the run's tokenizer to compare with the given one. Return None if it is lost, as it often is."""
    with suppress(DirgeoError):
        if (saved.folder / ASSETS).is_dir():
            return find_tokenizer(saved.arguments, saved.folder / ASSETS)
    return None


def _other_ids(tokenizer: Any, in_training: Any, adds_unwanted_tokens: bool) -> str | None:
    """Say how the export's tokenizer departs from training. Added tokens may differ, as a chat model's do."""
    if tokenizer is None:
        return None
    if adds_unwanted_tokens and not tokenizer.is_fast:  # only a fast one can be configured not to
        return "This tokenizer puts a BOS or an EOS around every text, and the run's tokenizer did not"
    if in_training is None or in_training is tokenizer:
        return None
    vocabulary, added = tokenizer.get_vocab(), in_training.get_added_vocab()
    ordinary = ((token, x) for token, x in in_training.get_vocab().items() if token not in added)
    texts = [each.encode(PROBE, add_special_tokens=False) for each in (tokenizer, in_training)]
    if texts[0] != texts[1] or any(vocabulary.get(token) != number for token, number in ordinary):
        return "The --tokenizer gives other ids for a text than the run's own tokenizer does"
    return None


def _write_configs(
    folder: Path,
    saved: Checkpoint,
    match: Match,
    settings: SavedSettings,
    dtype: torch.dtype,
    generation: Generation,
) -> None:
    config = {
        **config_entries(match.family, match.held),
        **trained_as.record(match, saved),
        **further_training.config_entries(settings.merged(), match.family, match.held),
        **generation.ids,
        "architectures": [stock_architecture(match.family.model_type)],
        "dtype": dtype_name(dtype),
        "transformers_version": transformers.__version__,
    }
    for name, content in (("config.json", config), ("generation_config.json", generation.settings)):
        (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
