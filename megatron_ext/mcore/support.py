"""The settings under which an edit would be skipped or wrong, each with its flag and its remedy."""

from collections.abc import Iterator
from typing import NamedTuple

from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import TransformerConfig

from ..geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP, VALUE_EXCLUDE_SELF, Edit
from ..geometry.errors import DirgeoError


class Rule(NamedTuple):
    broken: object
    flag: str
    """Or the name in the config, where Megatron has no flag for it."""
    reason: str
    remedy: str = "Turn it off"


def check_supported(config: TransformerConfig, edit: Edit) -> None:
    """Raise with every conflict at once, so that one trip through a job queue finds them all."""
    if edit.is_for_analysis_only:
        raise DirgeoError("drop-diagonal and chosen heads are for analysis. Use them with `apply_edit`.")
    edit.layer_indices(config.num_layers)
    if config.cuda_graph_impl == "transformer_engine" and not uses_transformer_engine_attention(config):
        raise DirgeoError(
            "--cuda-graph-impl transformer_engine replays torch's attention with an empty mask, which shows "
            "it later tokens. Use Transformer Engine's attention, or --cuda-graph-impl local."
        )
    if conflicts := [
        f"{site} cannot run with {rule.flag}: {rule.reason}. {rule.remedy}, or choose another site."
        for site in edit.sites
        for rule in _rules(config, site, edit)
        if rule.broken
    ]:
        raise DirgeoError("\n".join(conflicts))


def uses_transformer_engine_attention(config: TransformerConfig) -> bool:
    return config.transformer_impl != "local" and config.attention_backend != AttnBackend.local


def _rules(config: TransformerConfig, site: str, edit: Edit) -> Iterator[Rule]:
    if site == edit.value_site:
        yield from _value_rules(config)
    if site == VALUE_EXCLUDE_SELF:
        yield from _exclude_self_rules(config)
    if site in (RESIDUAL_ATTN, RESIDUAL_MLP):
        yield from _residual_rules(config, "attn_norm" if site == RESIDUAL_ATTN else "mlp_norm")


def _value_rules(config: TransformerConfig) -> Iterator[Rule]:
    bypass, quantised = "it never calls core attention", "attention would see quantised tensors"
    yield Rule(config.flash_decode, "--flash-decode", bypass)
    yield Rule(getattr(config, "cache_mla_latents", False), "--cache-mla-latents", bypass)
    yield Rule(config.experimental_attention_variant, "--experimental-attention-variant", bypass)
    yield Rule(config.use_kitchen_attention, "--use-kitchen-attention", "it replaces core attention")
    yield Rule(config.fp8_multi_head_attention, "fp8_multi_head_attention", quantised)
    yield Rule(getattr(config, "use_fused_mla_q_uproj", False), "use_fused_mla_q_uproj", quantised)
    yield Rule(
        getattr(config, "use_fused_mla_kv_rope_quant", False), "use_fused_mla_kv_rope_quant", quantised
    )


def _exclude_self_rules(config: TransformerConfig) -> Iterator[Rule]:
    logit = "the kernel's logits would not be scale·q·k"
    yield Rule(
        config.attention_dropout > 0,
        f"--attention-dropout {config.attention_dropout:g}",
        "a fused kernel does not say whether it dropped the diagonal",
        "Pass --attention-dropout 0 (Megatron's default is 0.1)",
    )
    yield Rule(
        config.attention_cp_layout == "contiguous" and config.context_parallel_size > 1,
        "--attention-cp-layout contiguous",
        "it reads the log-sum-exp only in the zigzag layout",
        "Drop the flag",
    )
    yield Rule(config.fp8_dot_product_attention, "fp8_dot_product_attention", logit)
    yield Rule(config.attn_logit_softcapping is not None, "--attn-logit-softcapping", logit)
    yield Rule(config.softmax_type != "vanilla", "--softmax-type", "sinks are untested", "Set it to vanilla")
    yield Rule(config.batch_invariant_mode, "--batch-invariant-mode", "it needs another kernel")
    if uses_transformer_engine_attention(config):
        yield Rule(
            config.attention_backend != AttnBackend.fused,
            f"--attention-backend {getattr(config.attention_backend, 'name', config.attention_backend)}",
            "only Transformer Engine's fused kernel gives its log-sum-exp",
            "Pass --attention-backend fused",
        )
        yield Rule(
            not (config.bf16 or config.fp16),
            "fp32 on Transformer Engine",
            "its fused kernel takes 16 bits",
            "Pass --bf16 or --transformer-impl local",
        )


def _residual_rules(config: TransformerConfig, norm: str) -> Iterator[Rule]:
    bypass = "it replaces the residual add"
    yield Rule(config.enable_mhc_connections, "--enable-mhc-connections", bypass)
    yield Rule(config.wide_residual is not None, "--wide-residual", bypass)
    yield Rule(config.inference_fuse_tp_communication, "--inference-fuse-tp-communication", bypass)
    yield Rule(config.moe_shortcut_connection, "--moe-shortcut-connection", "it reorders the residual adds")
    yield Rule(
        config.fine_grained_activation_offloading and norm in (config.offload_modules or ()),
        f"--offload-modules {norm}",
        "it frees the stream that the edit's backward reads",
        f"Take {norm} off the list",
    )
