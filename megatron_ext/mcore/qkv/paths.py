"""List the paths from the QKV projection to attention, and say which of them a config allows.

All compute the same function, with the same checkpoint keys.
"""

from megatron.core import __version__ as megatron_version
from megatron.core.extensions import transformer_engine
from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding as yarn
from megatron.core.transformer.transformer_config import TransformerConfig
from packaging.version import Version

from ...settings.hybrids import has_other_attention
from ...settings.table import uses_te_attention

FUSED = "fused"
"""dirgeo's kernels: one pass each way, which a value edit shares."""
MEGATRON_FUSED = "megatron-fused"
"""Megatron's `fused_single_qkv_rope`, which has no flag of its own."""
PLAIN = "plain"
"""Megatron's default: a split, then the norms and the rotations one by one."""
AUTO = "auto"
PATHS = (FUSED, MEGATRON_FUSED, PLAIN)


def obstacle(config: TransformerConfig, path: str) -> str | None:
    """Why a model with this config cannot take `path`, if it cannot."""
    if path == PLAIN:
        return None
    if not (transformer_engine.HAVE_TE and uses_te_attention(config)):
        return "it needs Transformer Engine's attention"
    if Version(megatron_version).release[:2] < (0, 21):
        return "it needs Megatron-Core 0.21"
    if config.multi_latent_attention:
        return "latent attention has no single QKV projection"
    if not config.apply_rope_fusion:
        return "it needs --position-embedding-type rope, without --no-rope-fusion"
    unsupported = {
        # Megatron's fused path does not refuse these two. It ignores them, and so computes another model.
        "--rotary-interleaved": config.rotary_interleaved,
        "YaRN's attention factor": yarn._yarn_get_concentration_factor_from_config(config) != 1,
        "--attention-output-gate": config.attention_output_gate,
        "fewer key-value heads than tensor-parallel ranks": (
            config.num_query_groups < config.tensor_model_parallel_size
        ),
        "an odd --kv-channels": config.kv_channels % 2,
        "--qk-l2-norm": config.qk_l2_norm,
        "--qk-layernorm with LayerNorm": config.qk_layernorm and config.normalization != "RMSNorm",
        "FP8 attention": config.fp8_dot_product_attention or config.fp8_multi_head_attention,
        "activation offloading": config.fine_grained_activation_offloading or config.cpu_offloading,
        "the contiguous layout of context parallelism": config.attention_cp_layout == "contiguous",
        "--experimental-attention-variant": has_other_attention(config),
        "--transformer-impl inference_optimized": config.transformer_impl != "transformer_engine",
        "Kitchen": config.use_kitchen,
        "--batch-invariant-mode": config.batch_invariant_mode,
        "--flash-decode": config.flash_decode,
        "--test-mode": config.test_mode,
    }
    if path == FUSED:
        unsupported["fused_single_qkv_rope"] = config.fused_single_qkv_rope
    else:
        unsupported["--no-rope-freq"] = any(config.no_rope_freq or ())
        unsupported["--qk-layernorm on heads whose size is not a power of 2"] = (
            config.qk_layernorm and config.kv_channels.bit_count() != 1
        )
    return next((f"it cannot run with {name}" for name, is_used in unsupported.items() if is_used), None)
