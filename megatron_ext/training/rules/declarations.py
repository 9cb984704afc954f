"""Refuse a change of the model, the tokenizer, the optimizer or the data until the user has declared it."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...errors import DirgeoError
from ...settings.definition import DATA_PATHS, Difference, Part
from ...settings.setting import Effect, is_among
from ...settings.table import SETTINGS
from ..resume.changes import BATCH, CHANGE, LENGTH, SCHEDULE, Changes, GivenFlags
from ..resume.start import Start

ORDER_SETTINGS = [
    "seed",
    "seq_length",
    "split",
    "dataloader_type",
    "data_sharding",
    "mid_level_dataset_surplus",
    "phase_transition_iterations",
]
"""These decide which sample comes next. So a change of them is judged by comparing the data's order."""
_HARMLESS = """
    micro_batch_size decrease_batch_size_if_needed calculate_per_token_loss pad_vocab_size
    mtp_normalize_loss_by_main_tokens loss_scale initial_loss_scale min_loss_scale loss_scale_window
    hysteresis"""
_SHAPES = """
    num_attention_heads kv_channels swiglu quick_geglu add_position_embedding experimental_attention_variant
    *_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim linear_* mamba_* gdp_num_householder"""
"""Settings that determine tensor shapes, in addition to those that the table marks as a shape."""
_OTHER_TENSORS = """
    qk_layernorm add_bias_linear add_qkv_bias normalization untie_embeddings_and_output_weights softmax_type
    mtp_num_layers mtp_use_repeated_layer moe_shared_expert_gate moe_router_enable_expert_bias
    dirgeo_no_query_norm"""
_OTHER_GROUPS = "apply_wd_to_qk_layernorm rmsnorm_weight_decay_mult moe_router_skip_muon use_mup"
_OF_THE_OPTIMIZER = f"optimizer adam_* sgd_* muon_* lion_* decoupled_* {_OTHER_GROUPS}"


class Undeclared(NamedTuple):
    fault: str
    """What differs, with both values, and what restores it."""
    names: Sequence[str]
    """The settings to declare. Empty if no declaration can make the change work."""
    needs_new_optimizer: bool = False


def refuse_undeclared(
    found: Sequence[Undeclared], flags: GivenFlags, args: Namespace, start: Start | None
) -> None:
    """Raise one error that ends with the words that declare all of the changes."""
    if not found:
        return
    lines = [each.fault for each in found]
    if start and start.is_own:
        lines.append(f"This launch continues the run in {args.save}. For a new run, choose another --save.")
    if all(each.names for each in found):
        names = dict.fromkeys(flags.name_of(name) for each in found for name in each.names)
        is_anew = any(each.needs_new_optimizer for each in found) and not args.no_load_optim
        cost, flag = (" with a new optimizer state", "--no-load-optim ") if is_anew else ("", "")
        lines.append(f"To make the change{cost}, add: {flag}{CHANGE} {' '.join(names)}")
    raise DirgeoError("\n".join(lines))


def undeclared_settings(changes: Changes, args: Namespace, start: Start) -> Iterator[Undeclared]:
    flags = changes.flags
    for name, difference in changes.differences.items():
        if (
            name in flags.declared
            or _is_harmless(difference, args, start)
            or _is_implied(difference, args, start)
        ):
            continue
        old, new = flags.shown(name, difference.old), flags.shown(name, difference.new)
        fault = f"{start.folder} was trained with {old}, and this launch has {new}."
        if _fixes_shapes(difference, start):
            yield Undeclared(f"{fault} The saved tensors depend on that value, so it cannot be changed.", ())
        else:
            yield Undeclared(fault, [name], needs_new_optimizer(difference) and not start.weights_only)


def needs_new_optimizer(difference: Difference) -> bool:
    """Tell whether the saved state of the optimizer may not fit after this change."""
    name, _, old, new = difference
    if name == "position_embedding_type":
        return "learned_absolute" in (old, new)
    if name == "decoupled_lr":
        return None in (old, new)
    return is_among(name, f"optimizer {_OTHER_TENSORS} {_OTHER_GROUPS}")


def _is_harmless(difference: Difference, args: Namespace, start: Start) -> bool:
    """Tell whether a change loses nothing, or is judged later by the content of the files."""
    name, part, old, new = difference
    if part is Part.DATA:
        has_order = not (args.mock_data or args.sft or args.use_varlen_dataset)
        return args.skip_train or name in DATA_PATHS or (name in ORDER_SETTINGS and has_order)
    if part is not Part.OPTIMIZATION:
        return part is not Part.MODEL or name == "pad_vocab_size"
    if name in LENGTH and None not in (old, new):
        return new > old or not _shortens_schedule(args) or (name == "train_iters" and new <= start.step)
    saved = vars(start.arguments)
    length = saved.get({"lr_decay_iters": "train_iters", "lr_decay_samples": "train_samples"}.get(name, ""))
    pins_the_end = old is None and new == length
    return args.skip_train or pins_the_end or is_among(name, _HARMLESS)


def _shortens_schedule(args: Namespace) -> bool:
    has_own_end = args.lr_decay_iters or args.lr_decay_samples or args.max_steps
    decays = args.lr_decay_style not in ("constant", "inverse-square-root")
    return decays and not (has_own_end or args.use_checkpoint_opt_param_scheduler or args.skip_train)


def _is_implied(difference: Difference, args: Namespace, start: Start) -> bool:
    """Tell whether one of Megatron's own flags has asked for the change already."""
    name = difference.name
    if name.startswith("mtp_") and not getattr(start.arguments, "mtp_num_layers", None):
        return bool(start.weights_only or args.no_load_optim)  # the new layers leave the model as it is
    if args.override_opt_param_scheduler and name in SCHEDULE | LENGTH | BATCH:
        return not needs_new_optimizer(difference) or bool(args.no_load_optim)
    return (
        bool(args.no_load_optim) and is_among(name, _OF_THE_OPTIMIZER) and difference.part is not Part.MODEL
    )


def _fixes_shapes(difference: Difference, start: Start) -> bool:
    name, _, old, new = difference
    if name == "padded_vocab_size":
        return False  # Megatron pads or cuts the embedding
    if name == "num_layers":
        return not (start.finetune and new < old)
    if name == "max_position_embeddings":
        return getattr(start.arguments, "position_embedding_type", None) == "learned_absolute"
    return SETTINGS[name].effect is Effect.SHAPE or is_among(name, _SHAPES)
