"""Name the flags in which a launch differs from the one that saved its checkpoint.

These are notes and warnings, not refusals, because people change some settings on purpose, for example to
lengthen the context.
"""

from argparse import Action, Namespace
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ...checkpoints.metadata import is_placeholder
from ...settings.setting import Effect
from ...settings.table import SETTINGS

_TENSORS = "mtp_num_layers mtp_use_repeated_layer add_position_embedding moe_grouped_gemm"
"""Beside the model's shape and function, these decide which tensors it has."""
_ROUNDING = """
    tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size expert_model_parallel_size
    world_size bf16 fp16 fp8 fp8_recipe fp4 transformer_impl mtp_loss_scaling_factor"""
"""The same run is computed with other rounding or other dropout masks, or weighs its losses anew."""
_NOT_A_CHANGE = """
    load pretrained_checkpoint ckpt_step finetune use_checkpoint_args use_tokenizer_model_from_checkpoint_args
    override_opt_param_scheduler use_checkpoint_opt_param_scheduler override_ckpt_iteration
    data_path data_args_path train_data_path valid_data_path test_data_path per_split_data_args_path
    per_dataset_sequences_path tokenizer_model vocab_file merge_file metadata_path"""
"""They say where files are, or how to load them."""
_DERIVED = """
    encoder_num_layers encoder_seq_length max_seq_length_per_sample start_weight_decay end_weight_decay
    eval_global_batch_size eval_micro_batch_size padded_vocab_size"""
"""Unless they are typed, they only follow another flag."""


@dataclass(frozen=True)
class Changes:
    flags: Mapping[str, str]
    """Each changed setting -> its change, in words."""

    @classmethod
    def between(
        cls, saved: Namespace | None, args: Namespace, actions: Mapping[str, Action], typed: Collection[str]
    ) -> "Changes":
        """An import saves few arguments. One that it lacks counts as changed if the user has `typed` it."""
        flags = {}
        skipped = {*_NOT_A_CHANGE.split(), *(name for name in _DERIVED.split() if name not in typed)}
        for name in sorted(actions.keys() - skipped, key=lambda name: (name not in typed, name)):
            if saved is None or name not in SETTINGS or not (hasattr(saved, name) or name in typed):
                continue
            action = actions[name]
            old, new = getattr(saved, name, action.default), getattr(args, name, None)
            if old != new and not is_placeholder(old) and (old or new):
                switch = "added" if new == action.const else "dropped"
                change = switch if action.nargs == 0 else f"from {_shown(old)} to {_shown(new)}"
                flags[name] = f"{action.option_strings[0]} {change}"
        if (ranks := getattr(saved, "world_size", args.world_size)) != args.world_size:
            flags["world_size"] = f"the number of ranks from {ranks} to {args.world_size}"
        return cls(flags)

    def to_tensors(self) -> str:
        return self._listed((Effect.SHAPE, Effect.FUNCTION), _TENSORS)

    def to_optimizer(self) -> str:
        return self._listed((Effect.SHAPE, Effect.FUNCTION, Effect.TRAINING, Effect.EXECUTION))

    def to_training(self) -> str:
        return self._listed((Effect.TRAINING, Effect.SHAPE), f"{_TENSORS} {_ROUNDING}")

    def _listed(self, effects: tuple[Effect, ...], names: str = "") -> str:
        return ", ".join(
            change
            for name, change in self.flags.items()
            if SETTINGS[name].effect in effects or name in names.split()
        )


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value)


def model_changes(saved: Namespace, args: Namespace, padded_vocab_size: int) -> Iterator[str]:
    """Describe what Megatron would load without a message. A setting that was not saved is skipped."""
    if changed := [
        f"{name} from {value} to {getattr(args, name)}"
        for name, value in vars(saved).items()
        if getattr(args, name, value) != value and (row := SETTINGS.get(name))
        if row.effect is Effect.FUNCTION and (row.is_on(vars(saved)) or row.is_on(vars(args)))
    ]:
        yield (
            f"the flags change the checkpoint's {', '.join(changed)}. "
            "Unless that is meant, give the model flags that it was saved with."
        )
    if (rows := getattr(saved, "padded_vocab_size", None)) and rows < padded_vocab_size:
        yield (
            f"the padded vocabulary grows from {rows} to {padded_vocab_size}. The new rows are zeros, and "
            f"take part in the softmax. --padded-vocab-size {rows} keeps the checkpoint's."
        )
