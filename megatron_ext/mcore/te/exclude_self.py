"""Apply `value-exclude-self` on Transformer Engine, whose public attention returns no log-sum-exp.

TE's `DotProductAttention` checks its inputs, picks a backend and calls a child module for it. The child for
cuDNN, `fused_attention`, has no state and is wrapped here. It saves the log-sum-exp for its backward pass,
which is where we read it. Both the child and what it saves are private to TE, hence the version range.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor, nn

from ...compat.patching import patch
from ...errors import DirgeoError
from ...geometry.opaque_attention import SelfWeights, edit_around
from ...geometry.projection import Projection
from ...geometry.qkv.fused import Link
from .head_exchange import HeadExchange
from .statistics import Statistics

OLDEST_TE, NEWEST_TE = (2, 15), (2, 22)

# These two tables list every keyword that TE passes to the child. An unknown keyword might change the logits.
_MUST_BE_OFF = {
    "core_attention_bias": "an attention bias",
    "fp8": "FP8 attention",
    "fp8_output": "FP8 attention output",
    "inference_params": "Transformer Engine's KV cache",
    "packed_kv": "a kv_layer argument",
    "packed_qkv": "a qkv_layer argument",
    "score_mod": "score_mod",
}
_PASSED_ON = {
    *("qkv_layout", "attn_mask_type", "window_size", "bottom_right_diagonal", "core_attention_bias_type"),
    *("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"),
    *("max_seqlen_q", "max_seqlen_kv", "attention_mask", "pad_between_seqs", "softmax_offset"),
    *("cp_group", "cp_comm_type", "cp_global_ranks", "cp_stream", "load_balancing_strategy"),
    *("fused_attention_backend", "fast_zero_fill", "bf16_backward", "fp8_meta", "quantizers"),
    *("score_mod_bprop", "score_mod_bprop_tensors", "score_mod_tensors"),
}
_KNOWN = {*_MUST_BE_OFF, *_PASSED_ON}


def exclude_self_on(te_attention: nn.Module, projection: Projection) -> None:
    """Edit a built TE `DotProductAttention` in place. Its state-dict keys stay as they are."""
    from transformer_engine import __version__ as version

    if not OLDEST_TE <= Version(version).release[:2] <= NEWEST_TE:
        supported = "{}.{} to {}.{}".format(*OLDEST_TE, *NEWEST_TE)
        raise DirgeoError(
            f"value-exclude-self supports Transformer Engine {supported}, and this is {version}. "
            "Install a supported version, or use value-full, which runs on any version."
        )
    child = ExcludeSelfFusedAttention(te_attention.fused_attention, projection)
    # Not a hook, which a direct call of `forward` would skip.
    patch(te_attention, fused_attention=child, forward=partial(_forward_through, child, te_attention.forward))


class ExcludeSelfFusedAttention(nn.Module):
    """Takes the place of TE's `FusedAttention`, and calls it."""

    def __init__(self, original_child: Any, projection: Projection) -> None:
        super().__init__()
        if isinstance(original_child, ExcludeSelfFusedAttention):
            raise DirgeoError("This attention module already has value-exclude-self. Add the edit once.")
        _refuse({"cross-attention": original_child.attention_type != "self"})
        self.original = original_child
        self.softmax_scale = original_child.softmax_scale
        self.projection = projection
        self.was_called = False
        self.link: Link | None = None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        if torch.is_inference_mode_enabled():  # in which TE could not save the statistics for us to read
            with torch.inference_mode(False), torch.no_grad():
                options = {name: _savable(x) if isinstance(x, Tensor) else x for name, x in options.items()}
                return self.forward(_savable(query), _savable(key), _savable(value), **options)
        self._check(query, key, options)
        self.was_called = True
        head_group, options = _without_head_exchange(options)
        if head_group is None:
            output, largest_logit = self._attend(query, key, value, self.projection, options)
        else:
            output, largest_logit = self._attend_by_head(query, key, value, head_group, options)
        return output if largest_logit is None else (output, largest_logit)

    def _attend_by_head(
        self, query: Tensor, key: Tensor, value: Tensor, group: dist.ProcessGroup, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """Attend with our own all-to-all.

        TE's all-to-all would leave the statistics on other ranks than their tokens.
        """
        if key.size(-2) % group.size():
            raise DirgeoError(
                f"--cp-comm-type a2a cannot divide {key.size(-2)} key-value heads among {group.size()} "
                "ranks. Use p2p or all_gather."
            )
        starts = _starts(options) if query.dim() == 3 else None
        if starts is not None and options["cp_group"] is not None:
            starts = starts // options["cp_group"].size()  # the ring has cut each sequence already
        exchange = HeadExchange.of(group, query, starts)
        options = options | {"qkv_layout": "_".join(["thd" if query.dim() == 3 else "sbhd"] * 3)}
        if (sinks := options.get("softmax_offset")) is not None:
            # A copy, since cuDNN wants aligned memory. The ranks' gradients are summed like all gradients.
            options["softmax_offset"] = sinks.chunk(group.size(), 1)[group.rank()].clone()
        all_queries, all_keys, all_values = exchange.to_heads(query, key, value)
        output, largest_logit = self._attend(
            all_queries, all_keys, all_values, self.projection.split_over(group), options
        )
        if largest_logit is not None:
            mine, largest_logit = largest_logit.detach(), largest_logit.new_empty(query.size(-2))
            dist.all_gather(list(largest_logit.chunk(group.size())), mine, group=group)
        (output,) = exchange.to_tokens(output.unflatten(-1, (-1, value.size(-1))))
        return output.flatten(-2), largest_logit

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, projection: Projection, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """The edited output, and each head's largest logit where qk-clip asks for it."""
        group, sinks, largest_logit = options["cp_group"], options.get("softmax_offset"), None
        if sinks is not None and sinks.requires_grad and not query.requires_grad:
            query = query.detach().requires_grad_()  # or this would be taken for inference
        statistics = Statistics(
            query.shape[:-1],
            options["cu_seqlens_q"] if "padding" in options["attn_mask_type"] else None,
            _starts(options) if query.dim() == 3 else None,
            comm_type=None if group is None else options["cp_comm_type"],
            ranks=1 if group is None else group.size(),
            rank=0 if group is None else group.rank(),
            has_sinks=sinks is not None,
        )

        def attend(*qkv: Tensor) -> Tensor:
            nonlocal largest_logit
            output = self.original(*qkv, **options)
            if self.original.return_max_logit:
                output, largest_logit = output
            if (padding := statistics.dense_padding()) is not None:
                output.data.masked_fill_(padding, 0)  # TE clears only a packed output itself
            return output

        if group is not None:  # TE would copy them, and we would keep the views alive beside its copies
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        self_weights = SelfWeights(statistics.read_lse, self.softmax_scale)
        passes = self.link.passes_for(query, key, value) if self.link else None
        return edit_around(attend, query, key, value, projection, self_weights, passes=passes), largest_logit

    def _check(self, query: Tensor, key: Tensor, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - _KNOWN):
            raise DirgeoError(
                f"This Transformer Engine passes attention options ({', '.join(unknown)}) that "
                "value-exclude-self does not know. Upgrade dirgeo, or use value-full."
            )
        balancing = getattr(options.get("load_balancing_strategy"), "name", "DUAL_CHUNK_SWAP")
        padded = "padding" in options["attn_mask_type"]
        queries_last = query.size(0) < key.size(0) and options["bottom_right_diagonal"] and not padded
        layout = options["qkv_layout"]  # such as "sbh3d", "thd_t2hd" or "sbhd_sbhd_sbhd"
        token_order = "sb" if query.dim() == 4 else "t"
        _refuse(
            {
                **{what: _is_on(options.get(name)) for name, what in _MUST_BE_OFF.items()},
                "ALiBi or another bias type": options["core_attention_bias_type"] != "no_bias",
                "attention dropout": self.training and self.original.attention_dropout > 0,
                "the contiguous layout of context parallelism": balancing != "DUAL_CHUNK_SWAP",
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


def _without_head_exchange(options: dict[str, Any]) -> tuple[dist.ProcessGroup | None, dict[str, Any]]:
    """The ranks that trade heads, if any, and the options for the context parallelism that remains."""
    group, comm_type, ranks = options["cp_group"], options["cp_comm_type"], options["cp_global_ranks"]
    heads = None
    if isinstance(group, list):  # a2a+p2p
        (heads, group), comm_type = group, "p2p"
        ranks = ranks[heads.rank() :: heads.size()]
    elif comm_type == "a2a":
        heads, group = group, None
    heads, group = (None if x is None or x.size() == 1 else x for x in (heads, group))
    return heads, options | {"cp_group": group, "cp_comm_type": comm_type, "cp_global_ranks": ranks}


def _savable(x: Tensor) -> Tensor:
    """An ordinary tensor over the memory of one that was made in inference mode."""
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.size(), x.stride())


def _starts(options: Mapping[str, Any]) -> Tensor:
    padded = options["cu_seqlens_q_padded"]
    return options["cu_seqlens_q"] if padded is None else padded


def _is_on(option: object) -> bool:
    return option is not None and option is not False


def _refuse(features: Mapping[str, object]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise DirgeoError(
            f"value-exclude-self cannot run on Transformer Engine with {' or '.join(used)}. "
            "Turn that off, or choose another site."
        )


def _forward_through(
    child: ExcludeSelfFusedAttention,
    forward: Callable[..., Tensor],
    *args: Any,
    link: Link | None = None,
    **kwargs: Any,
) -> Tensor:
    child.was_called, child.link = False, link  # TE would not pass a keyword of ours on to the child
    try:
        output = forward(*args, **kwargs)
    finally:
        child.link = None
    if not child.was_called:
        raise DirgeoError(
            "On Transformer Engine, value-exclude-self needs the fused attention backend, but another "
            "backend was chosen. Pass --attention-backend fused; if that fails too, NVTE_DEBUG=1 "
            "NVTE_DEBUG_LEVEL=2 shows why."
        )
    return output
