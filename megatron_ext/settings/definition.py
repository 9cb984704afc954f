"""Collect everything that defines a run in a `RunDefinition`, and compare two definitions.

The definition is stored in a checkpoint's arguments, and also in the run's record. A launch takes its
defaults from the saved definition, and refuses an undeclared difference. An A/B gives no verdict if its runs
have such a difference.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

from ..formats import CONTENTS
from ..tokenizer import TokenizerDigest
from .retired import in_todays_terms
from .setting import Effect, is_among
from .table import SETTINGS
from .unused import why_unused

CONTENTS_KEY = "dirgeo_contents"
TOKENIZER, TRAINING_DATA, VALIDATION_DATA = "tokenizer_model", "data_path", "valid_data_path"
"""A difference in content is reported under one of these names, whichever flags supplied the content."""

type Blend = list[list[Any]]
"""The weight, or None, and the digest of each shard."""


class Part(StrEnum):
    MODEL = "model"
    TOKENIZER = "tokenizer"
    DATA = "data"
    OPTIMIZATION = "optimization"
    VALIDATION = "validation"
    INITIALIZATION = "initialization"
    """How the first weights are drawn. A resume does not depend on it."""
    EXECUTION = "execution"
    """The layout, the precision and the kernels, which change only rounding and random masks."""


DATA_PATHS = (
    *("data_path", "data_args_path", "per_split_data_args_path"),
    *("train_data_path", "valid_data_path", "test_data_path"),
)
_NO_PART = """
    load pretrained_checkpoint ckpt_step finetune use_checkpoint_args use_tokenizer_model_from_checkpoint_args
    override_opt_param_scheduler use_checkpoint_opt_param_scheduler override_ckpt_iteration no_load_optim
    no_load_rng load_main_params_from_ckpt skip_train freeze_all_layers do_* skipped_train_samples yaml_cfg
    moe_use_upcycling moe_upcycling_granularity encoder_num_layers encoder_seq_length hybrid_override_pattern
    fault_injector_* error_injection_* logits_save_* logits_load_decode_threads
    dataloader_defer_npy_index_mmap dataloader_fast_cache_load per_dataset_sequences_path batch_size warmup"""
"""Settings that do not define the run. They control one launch or its loading, or repeat another setting."""
_PARTS = {
    Part.TOKENIZER: """
        tokenizer_* vocab_file merge_file vocab_size metadata_path special_tokens tiktoken_* null_tokenizer_*
        chat_template""",
    Part.DATA: f"""
        {" ".join(DATA_PATHS)} mock_data split seed seq_length dataloader_type data_sharding
        mid_level_dataset_surplus phase_transition_iterations reset_position_ids reset_attention_mask
        eod_mask_loss dataloader_inter_document_masking allow_ambiguous_pad_tokens fim_* sft sft_* varlen_*
        use_varlen_dataset iterations_to_skip""",
    Part.VALIDATION: "eval_* start_eval_at_iter *_validation multiple_validation_sets validation_set_names",
    Part.INITIALIZATION: """
        init_method_std embedding_init_method_std data_parallel_random_init dirgeo_zero_attention_output""",
    Part.MODEL: "mtp_num_layers mtp_use_repeated_layer mtp_hsm add_position_embedding",
    Part.OPTIMIZATION: """
        mtp_loss_scaling_factor mtp_detach_heads mtp_*_weight mtp_kd_* mtp_normalize_loss_by_main_tokens
        qk_clip qk_clip_* moe_input_jitter_eps""",
    Part.EXECUTION: """
        mamba_kernel_backend mamba_training_ssm_states_dtype gdp_cutedsl_kernel dsa_kernel_backend
        gdp_num_chunk_states_to_recompute mhc_fused_backend mhc_recompute_* make_vocab_size_divisible_by
        muon_concurrent_groups muon_use_syrk muon_ns_batch_size max_seq_length_per_sample""",
}
"""The settings whose part does not follow from their effect in the table, with `*` as in a shell."""
_PART_OF_EFFECT = {
    Effect.SHAPE: Part.MODEL,
    Effect.FUNCTION: Part.MODEL,
    Effect.TRAINING: Part.OPTIMIZATION,
    Effect.EXECUTION: Part.EXECUTION,
}


@cache
def part_of(name: str) -> Part | None:
    """Return the part of a run that a setting belongs to, or None if it defines nothing about the run."""
    if (setting := SETTINGS.get(name)) is None or setting.ignored or is_among(name, _NO_PART):
        return None
    listed = (part for part, patterns in _PARTS.items() if is_among(name, patterns))
    return next(listed, _PART_OF_EFFECT.get(setting.effect))


class Difference(NamedTuple):
    name: str
    part: Part
    old: Any
    new: Any


@dataclass(frozen=True)
class RunDefinition:
    settings: Mapping[str, Any]
    """Megatron's arguments, after its validation."""
    tokenizer: TokenizerDigest | None = None
    training_data: Blend | None = None
    validation_data: Blend | None = None
    """Each of these three is None where its content was not recorded."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "RunDefinition":
        """Read a checkpoint's saved arguments, or the settings in a run's record."""
        settings = in_todays_terms(arguments)
        if not (stored := settings.get(CONTENTS_KEY)):
            return cls(settings)
        contents = CONTENTS.upgrade(stored, "The record of the run's tokenizer and data")
        tokenizer = contents["tokenizer"] and TokenizerDigest(**contents["tokenizer"])
        return cls(settings, tokenizer, contents["training_data"], contents["validation_data"])

    def contents(self) -> dict[str, Any]:
        """Return what to store among the arguments, under `CONTENTS_KEY`."""
        data = {"training_data": self.training_data, "validation_data": self.validation_data}
        return CONTENTS.stamp({"tokenizer": self.tokenizer and self.tokenizer._asdict(), **data})

    def differences(self, new: "RunDefinition") -> list[Difference]:
        """List how `new` differs. The edit is not a Megatron setting, so the caller must compare it.

        The tokenizer and the data are compared by content if both runs have recorded it, and else by their
        flags. A setting is left out if one run does not have it, or if neither reads it.
        """
        contents = [
            Difference(TOKENIZER, Part.TOKENIZER, self.tokenizer, new.tokenizer),
            Difference(TRAINING_DATA, Part.DATA, self.training_data, new.training_data),
            Difference(VALIDATION_DATA, Part.VALIDATION, self.validation_data, new.validation_data),
        ]
        known = {each.name: each for each in contents if None not in (each.old, each.new)}
        by_flags = (
            each
            for each in self._different_settings(new)
            if not (each.part is Part.TOKENIZER and TOKENIZER in known)
            and not (each.name in DATA_PATHS and TRAINING_DATA in known)
        )
        return [*by_flags, *(each for each in known.values() if each.old != each.new)]

    def _different_settings(self, new: "RunDefinition") -> Iterator[Difference]:
        both = {**new.settings, **self.settings}, {**self.settings, **new.settings}
        for name in sorted(self.settings.keys() & new.settings.keys()):
            old_value, new_value = self.settings[name], new.settings[name]
            if not (part := part_of(name)) or are_equal(name, old_value, new_value):
                continue
            if any(is_read(name, settings) for settings in both):
                yield Difference(name, part, old_value, new_value)


def is_read(name: str, settings: Mapping[str, Any]) -> bool:
    """Tell whether a setting can change the result of a run with these `settings`."""
    if any(map(settings.get, SETTINGS[name].unless)):
        return False
    if name == "max_position_embeddings":  # rotary positions have no table, and it only limits --seq-length
        return settings.get("position_embedding_type", "learned_absolute") == "learned_absolute"
    return why_unused(name, _Incomplete(settings)) is None


class _Incomplete(dict[str, Any]):
    """Returns None for a missing argument. An import or an older release saves only some arguments."""

    def __missing__(self, name: str) -> None:
        return None


def are_equal(name: str, first: Any, second: Any) -> bool:
    return _comparable(name, first) == _comparable(name, second)


def _comparable(name: str, value: Any) -> Any:
    """Normalize a value. JSON turns a tuple into a list, and Megatron unwraps a list of one item."""
    if isinstance(value, list | tuple):
        return value[0] if len(value) == 1 else list(value) or None
    if name == "hybrid_layer_pattern" and isinstance(value, str):
        return value.replace("|", "")  # it only marks the pipeline's stages
    return value
