"""Use the checkpoint's value for each setting that the user has not typed."""

from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import Refusal
from ...matching.tokenizer import ASSETS
from ...settings.definition import DATA_PATHS, Part, RunDefinition, are_equal, is_read, part_of
from ...settings.setting import Effect
from ...settings.table import SETTINGS
from .changes import SCHEDULE, TOKENIZER_FILES, GivenFlags
from .save_folder import is_same_path
from .start import Start
from .untrusted import TRUST

_OF_THE_WEIGHTS = (Part.MODEL, Part.TOKENIZER)
_OF_THE_RUN = (*_OF_THE_WEIGHTS, Part.DATA, Part.OPTIMIZATION, Part.VALIDATION, Part.INITIALIZATION)
_ALSO_OF_THE_RUN = ("bf16", "fp16", "dirgeo_validation_tokens")
_KEEP_WORK = ("save_interval", "exit_signal_handler")
"""Without these, Megatron would save nothing until the run's end."""
_LOG_FOLDERS = ("tensorboard_dir", "dirgeo_record")
"""Without these, the run's record would be split between two folders."""
_NEVER_UNSET = (
    *(*DATA_PATHS, *TOKENIZER_FILES, "tokenizer_type", "vocab_size", "lr", "train_iters", "train_samples"),
    *("seq_length", "max_position_embeddings", "micro_batch_size"),
)
"""A run needs these, so listing one in --dirgeo-change does not reset it to Megatron's default."""
_USUALLY_DERIVED = (
    "kv_channels",
    "ffn_hidden_size",
    "moe_ffn_hidden_size",
    "bias_gelu_fusion",
    "dataloader_type",
)
"""Nearly every resume takes these, so its note leaves them out."""
_NAMES_CODE = {"spec": "--spec", "metadata_path": "--tokenizer-metadata"}
"""Megatron imports the module that each of these refers to."""
_ALTERNATIVES = (
    """data_path split | data_args_path split | mock_data split | per_split_data_args_path
        | train_data_path valid_data_path test_data_path""",
    """train_iters max_steps lr_decay_iters lr_warmup_iters lr_wsd_decay_iters
        | train_samples train_full_dataset lr_decay_samples lr_warmup_samples lr_wsd_decay_samples""",
    "train_samples | train_full_dataset",
    "max_steps | lr_decay_iters",
    "lr_warmup_fraction | lr_warmup_iters | lr_warmup_samples",
    "global_batch_size | step_batch_size_schedule",
    "swiglu | squared_relu | quick_geglu",
    "bf16 | fp16",
    "num_layers | encoder_num_layers",
    "seq_length | encoder_seq_length",
    "hybrid_layer_pattern | hybrid_override_pattern",
)
"""Alternative ways to set one thing. Megatron refuses a mix, so a typed way replaces the saved way."""


def take_saved_settings(args: Namespace, flags: GivenFlags, start: Start) -> dict[str, Any]:
    """Fill `args` from the checkpoint, and return what was taken."""
    saved = RunDefinition.of(vars(start.arguments or Namespace())).settings
    typed = set(flags.typed)
    if args.use_checkpoint_opt_param_scheduler and not start.weights_only:
        typed -= SCHEDULE
    left_alone = {*typed, *_replaced_by(typed), *_derived(saved), *(flags.declared - set(_NEVER_UNSET))}
    if not args.dirgeo_trust_checkpoint:
        left_alone |= _NAMES_CODE.keys()
    if args.tokenizer_type not in (None, saved.get("tokenizer_type")):
        left_alone |= {name for name in saved if part_of(name) is Part.TOKENIZER}
    taken = {
        name: saved[name]
        for name in sorted((saved.keys() & flags.actions.keys()) - left_alone)
        if _is_plain(saved[name]) and not are_equal(name, saved[name], getattr(args, name))
        if _is_inherited(name, saved, args, start)
    }
    taken |= _tokenizer_copy(taken, start)
    vars(args).update(taken)
    if transitions := taken.get("phase_transition_iterations"):  # Megatron parses this one itself
        args.phase_transition_iterations = ",".join(map(str, transitions))
    _keep_embedding_size(args, flags, saved)
    if args.dirgeo_chose_vocab_size and "padded_vocab_size" not in typed:
        taken["padded_vocab_size"] = args.padded_vocab_size
    return taken


def note_on_taken(taken: Mapping[str, Any], flags: GivenFlags) -> list[str]:
    shown = (flags.shown(name, value) for name, value in taken.items() if name not in _USUALLY_DERIVED)
    return [f"kept from the checkpoint: {words}"] if (words := ", ".join(shown)) else []


def code_rules(args: Namespace, flags: GivenFlags, start: Start) -> Iterator[Refusal]:
    """Refuse a checkpoint that refers to code, unless the user has decided whether to run that code."""
    for name, flag in _NAMES_CODE.items():
        saved = getattr(start.arguments, name, None)
        is_chosen = name in flags.typed or name in flags.declared or args.dirgeo_trust_checkpoint
        yield Refusal(
            saved and not is_chosen,
            f"{start.folder} was trained with {flags.shown(name, saved)}, which makes Megatron import code",
            f"If you trust that code, pass {flag} with that value, or pass {TRUST}",
        )


def _is_inherited(name: str, saved: Mapping[str, Any], args: Namespace, start: Start) -> bool:
    part = part_of(name)
    if name in _ALSO_OF_THE_RUN:
        return not start.weights_only
    if name in ("make_vocab_size_divisible_by", "bias_gelu_fusion"):  # other activations need the fusion off
        return True
    if name in _KEEP_WORK:
        return not start.weights_only
    if name in _LOG_FOLDERS:  # a run that was copied must not write into the original's log folders
        return start.is_own and is_same_path(saved.get("save"), args.save)
    if name == "padded_vocab_size" or part not in (_OF_THE_WEIGHTS if start.weights_only else _OF_THE_RUN):
        return False
    row = SETTINGS[name]
    if (
        start.weights_only
        and row.effect is Effect.FUNCTION
        and not (row.is_on(saved) or row.is_on(vars(args)))
    ):
        return False  # such as a balancing loss, which the new run chooses for itself
    return name == "max_position_embeddings" or is_read(name, saved)


def _replaced_by(typed: Collection[str]) -> Iterator[str]:
    for alternatives in _ALTERNATIVES:
        ways = [set(way.split()) for way in alternatives.split("|")]
        names = set().union(*ways)
        given = names.intersection(typed)
        yield from names.difference(*(way for way in ways if given <= way))


def _derived(saved: Mapping[str, Any]) -> Iterator[str]:
    """Yield the settings that Megatron derived. It must derive them again when their inputs change."""
    for name in ("global_batch_size", "micro_batch_size"):
        if saved.get(f"eval_{name}") == saved.get(name):
            yield f"eval_{name}"
    if saved.get("step_batch_size_schedule"):
        yield "global_batch_size"
    if saved.get("add_bias_linear"):
        yield "add_qkv_bias"


def _keep_embedding_size(args: Namespace, flags: GivenFlags, saved: Mapping[str, Any]) -> None:
    """Keep the saved size of the padded vocabulary.

    Megatron pads the vocabulary by the tensor-parallel size, and the padding takes part in the softmax.
    """
    rows = saved.get("padded_vocab_size")
    is_changed = any(
        name == "padded_vocab_size" or part_of(name) is Part.TOKENIZER for name in flags.declared
    )
    if args.padded_vocab_size is None and rows and not is_changed:
        fits = rows % args.tensor_model_parallel_size == 0
        args.padded_vocab_size = rows if fits else rows + -rows % args.tensor_model_parallel_size
        args.dirgeo_chose_vocab_size = bool(saved.get("dirgeo_chose_vocab_size"))


def _tokenizer_copy(taken: Mapping[str, Any], start: Start) -> dict[str, str]:
    """Return the checkpoint's copy of each tokenizer file whose saved path is used but no longer exists."""
    copies = {}
    for name, file in TOKENIZER_FILES.items():
        copy = start.folder / ASSETS / file
        if name == "tokenizer_model" and not copy.exists():
            copy = copy.parent
        if name in taken and not Path(str(taken[name])).exists() and copy.exists():
            copies[name] = str(copy)
    return copies


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
