"""Refuse a flag that asks for another model or another optimization, and that would do nothing."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping

from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

from ...errors import Refusal
from ...settings.definition import Part, part_of
from ...settings.unused import why_unused

# No run reads these, so they belong to no `Part`. But they ask for another model.
_OF_OTHER_MODELS = re.compile(
    "apply_residual_connection_post_layernorm|openai_gelu|vocab_extra_ids|head_lr_mult|num_classes"
    "|(bert|dino|swin|vision|img|patch|mask)_.*"
)


def ignored_rules(args: Namespace, typed: Mapping[str, str]) -> Iterator[Refusal]:
    """`typed` maps each argument that the user gave to its flag. `args` have been validated."""
    for name, flag in typed.items():
        if is_about_speed_or_logs(name) or not (reason := why_unused(name, vars(args))):
            continue
        remedy = "Drop it"
        if reason.startswith("only read with"):
            reason, remedy = f"it is {reason}", "Drop it, or add the flag that it needs"
        yield Refusal(not _holds_anyway(name, args), f"{flag} would do nothing: {reason}", remedy)


def is_about_speed_or_logs(name: str) -> bool:
    return part_of(name) in (None, Part.EXECUTION) and not _OF_OTHER_MODELS.fullmatch(name)


def _holds_anyway(name: str, args: Namespace) -> bool:
    """Return whether the run already has what the flag asks for, although nothing reads the flag."""
    if name == "vocab_size":
        try:
            tokens = build_tokenizer(args).vocab_size
        except Exception:  # the launch reports that when it needs the tokenizer
            return True
        return args.vocab_size <= tokens + -tokens % args.make_vocab_size_divisible_by
    return name.startswith(("moe_", "mtp_")) and not getattr(args, name)  # it turns off a part that is absent
