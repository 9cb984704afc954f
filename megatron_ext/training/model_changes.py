"""Flags that give a checkpoint's weights another function. Megatron loads them without a word.

They are reported and not refused, since people change some on purpose, as to lengthen the context.
"""

from argparse import Namespace
from collections.abc import Iterator

# None changes the shape of a tensor that the model asks for, so the load cannot notice.
SETTINGS = (
    *("normalization", "layernorm_epsilon", "layernorm_zero_centered_gamma", "qk_layernorm", "qk_l2_norm"),
    *("add_bias_linear", "add_qkv_bias", "untie_embeddings_and_output_weights"),
    *("swiglu", "quick_geglu", "squared_relu", "apply_residual_connection_post_layernorm"),
    *("position_embedding_type", "rotary_base", "rotary_percent", "rotary_interleaved", "no_rope_freq"),
    *("use_rope_scaling", "rope_scaling_factor", "rotary_seq_len_interpolation_factor"),
    *("window_size", "window_attn_skip_freq", "softmax_type", "attn_logit_softcapping"),
    *("moe_router_topk", "moe_router_pre_softmax", "moe_router_score_function"),
    "moe_router_topk_scaling_factor",
)


def model_changes(saved: Namespace, args: Namespace, padded_vocab_size: int) -> Iterator[str]:
    """A setting that the checkpoint does not record is passed over."""
    if changed := [
        f"{name} from {getattr(saved, name)} to {getattr(args, name)}"
        for name in SETTINGS
        if name in saved and getattr(saved, name) != getattr(args, name)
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
