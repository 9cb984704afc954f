"""`value-exclude-self` on Transformer Engine, whose public attention does not return its log-sum-exp.

TE's `DotProductAttention` checks its inputs, picks a backend and calls a child module for it. The child for
cuDNN, `fused_attention`, has no state and is replaced here. It is private to TE, hence the version range.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn

from ..geometry.attention import edited_attention
from ..geometry.errors import DirgeoError
from ..geometry.projection import Projection
from .te_kernel import TEKernel

OLDEST_TE, NEWEST_TE = (2, 15), (2, 21)

# Every keyword that TE passes to the child is in one of these, or is read by name in `_check`.
_FOR_KERNEL = {field.name for field in fields(TEKernel)} - {"scale", "deterministic"}
_MUST_BE_OFF = {
    "core_attention_bias": "an attention bias",
    "fp8": "FP8 attention",
    "fp8_output": "FP8 attention output",
    "inference_params": "Transformer Engine's KV cache",
    "packed_kv": "a kv_layer argument",
    "packed_qkv": "a qkv_layer argument",
    "score_mod": "score_mod",
    "softmax_offset": "attention sinks",
}
_WITHOUT_EFFECT = {
    *("attention_mask", "pad_between_seqs"),  # by now expressed in the cumulative lengths
    *("cp_comm_type", "cp_global_ranks", "cp_stream", "load_balancing_strategy"),
    *("bf16_backward", "fp8_meta", "quantizers"),
    *("score_mod_bprop", "score_mod_bprop_tensors", "score_mod_tensors"),
}
_KNOWN = {*_FOR_KERNEL, *_MUST_BE_OFF, *_WITHOUT_EFFECT, "core_attention_bias_type", "cp_group", "qkv_layout"}


def exclude_self_on(te_attention: nn.Module, projection: Projection) -> None:
    """Edit a built TE `DotProductAttention` in place. Its state-dict keys stay as they are."""
    from transformer_engine import __version__ as version

    if not OLDEST_TE <= Version(version).release[:2] <= NEWEST_TE:
        supported = "{}.{} to {}.{}".format(*OLDEST_TE, *NEWEST_TE)
        raise DirgeoError(
            f"value-exclude-self supports Transformer Engine {supported}, and this is {version}. "
            "Install one of those, or use value-full, which runs on any."
        )
    child = ExcludeSelfFusedAttention(te_attention.fused_attention, projection)
    te_attention.fused_attention = child
    # Not a hook, which a direct call of `forward` would skip.
    te_attention.forward = partial(_forward_through, child, te_attention.forward)


class ExcludeSelfFusedAttention(nn.Module):
    """Stands in for TE's `FusedAttention`, whose settings it takes."""

    def __init__(self, original_child: Any, projection: Projection) -> None:
        super().__init__()
        if isinstance(original_child, ExcludeSelfFusedAttention):
            raise DirgeoError("This attention module already has value-exclude-self. Add the edit once.")
        _refuse(
            {
                "cross-attention": original_child.attention_type != "self",
                "attention sinks": original_child.softmax_type != "vanilla",
                "qk-clip or logging of the largest logit": original_child.return_max_logit,
            }
        )
        self.original = original_child  # never called; its hook still reads old checkpoints
        self.softmax_scale = original_child.softmax_scale
        self.projection = projection
        self.was_called = False

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        self._check(query, key, options)
        if query.dim() == 4:  # TE's own child trusts the shapes over these four
            options["max_seqlen_q"], options["max_seqlen_kv"] = query.size(0), key.size(0)
            for name in ("cu_seqlens_q", "cu_seqlens_kv"):
                options[name] = options[name][: query.size(1) + 1]
        kernel = TEKernel(
            self.softmax_scale, self.original.deterministic, **{name: options[name] for name in _FOR_KERNEL}
        )
        # The kernel advances a random generator even without dropout. This picks the one TE would use.
        with self.original.attention_dropout_ctx():
            qkv = query.contiguous(), key.contiguous(), value.contiguous()  # once for both directions
            edited = edited_attention(*qkv, kernel, self.projection, exclude_self=True)
        self.was_called = True
        return edited.flatten(-2)

    def _check(self, query: Tensor, key: Tensor, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - _KNOWN):
            raise DirgeoError(
                f"This Transformer Engine passes its attention {', '.join(unknown)}, which "
                "value-exclude-self does not know. Upgrade dirgeo, or use value-full."
            )
        groups = options["cp_group"] if isinstance(options["cp_group"], list) else [options["cp_group"]]
        padded = "padding" in options["attn_mask_type"]
        queries_last = query.size(0) < key.size(0) and options["bottom_right_diagonal"] and not padded
        layout = options["qkv_layout"]  # such as "sbh3d", "thd_t2hd" or "sbhd_sbhd_sbhd"
        token_order = "sb" if query.dim() == 4 else "t"
        _refuse(
            {
                **{what: _is_on(options.get(name)) for name, what in _MUST_BE_OFF.items()},
                "ALiBi or another bias type": options["core_attention_bias_type"] != "no_bias",
                "attention dropout": self.training and self.original.attention_dropout > 0,
                "context parallelism": any(group is not None and group.size() > 1 for group in groups),
                f"the {layout} layout": not all(x.startswith(token_order) for x in layout.split("_")),
                "queries that are not the last keys": query.size(0) != key.size(0) and not queries_last,
            }
        )
        for suffix in ("", "_padded") if padded else ():
            ours, theirs = options[f"cu_seqlens_q{suffix}"], options[f"cu_seqlens_kv{suffix}"]
            if ours is not theirs:  # checked on the GPU, so that the host does not wait
                ours = options["cu_seqlens_q"] if ours is None else ours
                theirs = options["cu_seqlens_kv"] if theirs is None else theirs
                message = "value-exclude-self needs the same sequence lengths for queries and keys"
                torch._assert_async((ours == theirs).all(), message)


def _is_on(option: object) -> bool:
    return option is not None and option is not False


def _refuse(features: Mapping[str, object]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise DirgeoError(
            f"value-exclude-self cannot run on Transformer Engine with {' or '.join(used)}. "
            "Turn that off, or choose another site."
        )


def _forward_through(
    child: ExcludeSelfFusedAttention, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    child.was_called = False
    output = forward(*args, **kwargs)
    if not child.was_called:
        raise DirgeoError(
            "value-exclude-self needs Transformer Engine's fused attention, but it chose another backend. "
            "Pass --attention-backend fused; NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 shows what rules it out."
        )
    return output
