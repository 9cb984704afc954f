"""Find how two runs differ, and decide which differences can move the loss and which were declared."""

from collections.abc import Iterable, Iterator, Sequence

from ...settings.definition import (
    DATA_PATHS,
    TOKENIZER,
    TRAINING_DATA,
    VALIDATION_DATA,
    Difference,
    Part,
    part_of,
)
from ...settings.setting import is_among
from ...settings.table import SETTINGS
from ..flags import Flags
from ..runs import Run

VALIDATION_SET, FIRST_WEIGHTS = "validation_set", "first_weights"
"""The names of two differences that are not Megatron settings."""
_VALIDATED = "dirgeo_validated_digest"

_PRECISION = """
    params_dtype fp8 fp8_* fp4 fp4_* fp32_residual_connection fp16_lm_cross_entropy first_last_layers_bf16
    num_layers_at_*_in_bf16 exp_avg*_dtype main_*_dtype moe_router_dtype moe_expert_rank_capacity_factor"""
"""The settings of the execution that change more than rounding at the last digit."""
_PADDING = ("padded_vocab_size", "pad_vocab_size", "should_pad_vocab")
_NEVER_DERIVED = """
    lr min_lr weight_decay clip_grad adam_beta1 adam_beta2 optimizer split init_method_std num_layers"""
"""Megatron never derives these from another flag. So an arm declares one only by passing its exact flag."""


def differences(run: Run, other: Run, with_ignored: bool = False) -> list[Difference]:
    """List how `run` differs from `other`, apart from its edit and its seed. `old` is the other's value."""
    if not (run.settings and other.settings):
        return []
    found = [x for x in other.definition.differences(run.definition) if x.name != "seed"]
    old, new = other.settings.get(_VALIDATED), run.settings.get(_VALIDATED)
    if old != new and run.validation_tags and other.validation_tags:
        found.append(Difference(VALIDATION_SET, Part.VALIDATION, old, new))
    return [x for x in found if with_ignored or x.name not in run.ignored]


def pair_differences(run: Run, base: Run, with_ignored: bool = False) -> list[Difference]:
    """Like `differences`, with how the two runs began and what they changed between their launches."""
    found = {x.name: x for x in (*_of_history(run, base), *differences(run, base, True))}
    return [x for x in found.values() if with_ignored or x.name not in run.ignored]


def _of_history(run: Run, base: Run) -> Iterator[Difference]:
    if not (run.has_trained and base.has_trained):
        return
    if not _share_first_weights(run, base):
        yield Difference(FIRST_WEIGHTS, Part.INITIALIZATION, base.origin.path, run.origin.path)
    # A branch has no launches before the step at which it left its trunk.
    since = max(run.origin.step, base.origin.step)
    own, others = ([x for x in each.changes if x.step > since] for each in (run, base))
    for change in (*own, *others):
        if change not in own or change not in others:
            yield Difference(change.name, part_of(change.name) or Part.EXECUTION, change.old, change.new)


def _share_first_weights(run: Run, base: Run) -> bool:
    """Return whether both began from random weights or one checkpoint, or one is a branch of the other."""
    for branch, trunk in ((run, base), (base, run)):
        by_id = branch.origin.parent and branch.origin.parent == trunk.origin.run
        by_path = branch.origin.path and branch.origin.path == trunk.settings.get("save")
        if branch.origin.step and (by_id or by_path):
            return True
    own, other = run.origin, base.origin
    if own.run and other.run:
        return (own.parent, own.parent_step) == (other.parent, other.parent_step)
    return own.path == other.path and (not own.path or own.step == other.step)


def moves_the_loss(difference: Difference, run: Run) -> bool:
    """Return whether a difference can move the loss by more than another seed would."""
    name, part = difference.name, difference.part
    if part is Part.EXECUTION:
        return is_among(name, _PRECISION)
    if name == "micro_batch_size":  # experts are balanced within a micro-batch
        return bool(run.settings.get("num_experts"))
    return part is not Part.VALIDATION and not _is_detail_of_the_backend(name)


def defines_model_or_data(difference: Difference) -> bool:
    if difference.name == VALIDATION_DATA:
        return True
    is_of_either = difference.part in (Part.MODEL, Part.TOKENIZER, Part.DATA)
    return is_of_either and not _is_detail_of_the_backend(difference.name)


def _is_detail_of_the_backend(name: str) -> bool:
    """Return whether a setting depends only on the backend.

    The vocabulary's padding follows from the layout, and the form of the GELU from the fused kernels.
    """
    return name in _PADDING or (name in SETTINGS and bool(SETTINGS[name].unless))


def of_measured_text(found: Sequence[Difference], run: Run, base: Run) -> list[Difference]:
    """Keep the differences that change the tokens on which the loss is measured."""
    is_validated = run.validation_tags and base.validation_tags
    if is_validated and run.settings.get(_VALIDATED) and base.settings.get(_VALIDATED):
        names = {VALIDATION_SET, "eod_mask_loss"}
    else:
        names = {VALIDATION_SET, VALIDATION_DATA, "per_split_data_args_path", "mock_data", "seq_length"}
        names |= {"eod_mask_loss", "sft", "fim_data"}
        if not (is_validated and run.settings.get("valid_data_path")):
            names |= {*DATA_PATHS, "split"}
    return [x for x in found if x.name in names or x.part is Part.TOKENIZER]


def undeclared(found: Iterable[Difference], flags: Sequence[str]) -> list[Difference]:
    """Leave out the differences that these flags of the arms ask for, or that Megatron derives from them."""
    named = {flag[2:].replace("-", "_") for flag in Flags(flags).names()}
    named = {name for name in named if not name.startswith("dirgeo_") or name in SETTINGS}
    # A flag that is not spelled like its setting, such as --disable-bias-linear, may belong to any part.
    parts = {part_of(name) for name in named} if named <= SETTINGS.keys() else set(Part)

    def is_declared(difference: Difference) -> bool:
        if difference.name == FIRST_WEIGHTS:
            return "pretrained_checkpoint" in named
        if difference.name in (TRAINING_DATA, *DATA_PATHS):
            return not named.isdisjoint([*DATA_PATHS, "mock_data"])
        if difference.name == TOKENIZER:
            return any(part_of(name) is Part.TOKENIZER for name in named)
        if difference.name in named:
            return True
        return difference.part in parts and not is_among(difference.name, _NEVER_DERIVED)

    return [x for x in found if not is_declared(x)]
