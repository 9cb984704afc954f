"""Say which of Megatron's arguments do nothing in the launch script, always or under the other settings.

A test walks Megatron's parser, and fails on an argument that is not here and that no training code reads.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .hybrids import DELTA_NET, DELTA_NET_VARIANTS, MAMBA, RECURRENT, layer_pattern
from .setting import flag_of, is_among
from .table import SETTINGS

type Arguments = Mapping[str, Any]


class Unused(NamedTuple):
    names: str
    """Arguments, with `*` as in a shell."""
    reason: str
    unless: Callable[[Arguments], object] | None = None


def _needs(names: str, flags: str, setting: str, *values: object) -> Unused:
    """Describe arguments that are read only if `setting` is on, or has one of `values`."""

    def is_met(arguments: Arguments) -> object:
        return arguments.get(setting) in values if values else arguments.get(setting)

    return Unused(names, f"only read with {flags}", is_met)


_PLAIN_SYMBOLS = "*+-E|/"
_ROTARY = ("rope", "yarn", "mrope")
_VOCABULARY_FILES = ("GPT2BPETokenizer", "BertWordPieceLowerCase", "BertWordPieceCase")


def _reads_vocabulary_files(arguments: Arguments) -> bool:
    if arguments["tokenizer_type"] != "HuggingFaceTokenizer":
        return arguments["tokenizer_type"] in _VOCABULARY_FILES
    folder = Path(str(arguments["tokenizer_model"]))
    return folder.is_dir() and not (folder / "tokenizer.json").exists()


def _resets_positions(arguments: Arguments) -> object:
    """Return whether --reset-position-ids has its intended effect.

    Rotary positions are relative, so in effect they restart wherever a mask separates the documents.
    """
    is_apart = arguments["reset_attention_mask"] or arguments["dataloader_inter_document_masking"]
    return is_apart or arguments["position_embedding_type"] in ("learned_absolute", "mrope")


UNUSED = (
    Unused("rampup_batch_size", "only --step-batch-size-schedule makes Megatron change the batch size"),
    Unused("openai_gelu", "Megatron never reads it; the fused GELU, which is the default, is OpenAI's"),
    Unused("use_flash_attn", "--attention-backend alone decides"),
    Unused("""ckpt_fully_parallel_save_deprecated dist_ckpt_format_deprecated use_dist_ckpt_deprecated
        deprecated_use_mcore_models reuse_grad_buf_for_mxfp8_param_ag""", "deprecated in Megatron"),
    Unused("rl_* grpo_* refit_* langrl_*", "for reinforcement learning, and this script pretrains"),
    Unused(
        """inference_* mamba_inference_* mamba_replay_* host coordinator_host decode_only_cuda_graphs
        disagg_kv_transport_backend enable_chunked_prefill kv_cache_management_mode static_kv_memory_pointers
        nccl_all_reduce_for_prefill offset_sampling_seed_by_dp_rank use_legacy_static_engine
        num_speculative_tokens mlp_chunks_for_prefill""",
        "for inference, and this script trains",
    ),
    Unused(
        """bert_* decoder_num_layers decoder_seq_length img_h img_w patch_dim mask_type sample_rate
        relative_attention_* vision_pretraining_type""",
        "for BERT, T5 or vision, and this script trains a GPT",
    ),
    Unused("mamba_*", "only read with M in --hybrid-layer-pattern", lambda a: MAMBA in layer_pattern(a)),
    Unused("linear_attention_freq", "only read with --experimental-attention-variant gdn",
        lambda a: a.get("experimental_attention_variant")),
    Unused("linear_* gdn_*", "only read in a model with recurrent layers",
        lambda a: a.get("experimental_attention_variant") or set(layer_pattern(a)) - set(_PLAIN_SYMBOLS)),
    Unused("dsa_* csa_* output_projection_*", "only read with --experimental-attention-variant",
        lambda a: a.get("experimental_attention_variant") not in (None, *DELTA_NET_VARIANTS)
        or set(layer_pattern(a)) - set(_PLAIN_SYMBOLS + RECURRENT)),
    Unused("inprocess_max_iterations inprocess_progress_watchdog_interval", "Megatron never reads it"),
    Unused("num_query_groups", "only read with --group-query-attention",
        lambda a: a["group_query_attention"] or a["num_query_groups"] == a["num_attention_heads"]),
    _needs("moe_* expert_tensor_parallel_size", "--num-experts", "num_experts"),
    _needs("moe_shared_expert_gate", "--moe-shared-expert-intermediate-size",
        "moe_shared_expert_intermediate_size"),
    _needs("moe_router_num_groups", "--moe-router-group-topk", "moe_router_group_topk"),
    _needs("moe_router_bias_update_rate", "--moe-router-enable-expert-bias", "moe_router_enable_expert_bias"),
    _needs("moe_token_drop_policy", "--moe-expert-capacity-factor", "moe_expert_capacity_factor"),
    Unused("moe_shortcut_connection", "only read with --hybrid-layer-pattern", layer_pattern),
    Unused("moe_router_quantile_* moe_router_qb_*",
        "only read with --moe-router-load-balancing-type quantile_balancing",
        lambda a: "quantile" in str(a.get("moe_router_load_balancing_type"))),
    Unused("moe_aux_loss_coeff", "only read with --moe-router-load-balancing-type aux_loss",
        lambda a: "aux_loss" in str(a.get("moe_router_load_balancing_type") or "aux_loss")),
    Unused("experimental_attention_variant", "a hybrid's pattern chooses its layers, and yours has no G",
        lambda a: a.get("experimental_attention_variant") not in DELTA_NET_VARIANTS
        or DELTA_NET in (layer_pattern(a) or DELTA_NET)),
    Unused("add_qkv_bias use_rope_scaling rotary_seq_len_interpolation_factor", "unused in latent attention",
        lambda a: not a.get("multi_latent_attention")),
    Unused("mscale original_max_position_embeddings", "only read with --rope-type yarn",
        lambda a: not a.get("multi_latent_attention") or a.get("rope_type") != "rope"),
    Unused("position_embedding_type", "latent attention always has rotary positions",
        lambda a: not a.get("multi_latent_attention") or a.get("position_embedding_type") != "none"),
    _needs("mtp_*", "--mtp-num-layers", "mtp_num_layers"),
    _needs("mtp_kd_*", "--mtp-kl-loss-weight", "mtp_kl_loss_weight"),
    Unused("gdp_*", "only read with --spec", lambda a: a.get("spec")),
    _needs("fp8_*", "--fp8-format", "fp8"),
    _needs("fp4_*", "--fp4-format", "fp4"),
    _needs("fim_*", "--fim-data", "fim_data"),
    _needs("window_attn_skip_freq", "--window-size", "window_size"),
    Unused("yarn_original_*", "latent attention reads --original-max-position-embeddings",
        lambda a: not a.get("multi_latent_attention")),
    Unused("yarn_correction_*", "latent attention always rounds YaRN's correction range",
        lambda a: not a.get("multi_latent_attention")),
    Unused("yarn_*", "only read with --rope-type yarn",
        lambda a: not a.get("multi_latent_attention") or a.get("rope_type") != "rope"),
    Unused("yarn_*", "only read with --position-embedding-type yarn",
        lambda a: a.get("multi_latent_attention") or a.get("position_embedding_type") == "yarn"),
    Unused(
        "rotary_base rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling "
        "no_rope_freq",
        "only read with --position-embedding-type rope",
        lambda a: a.get("position_embedding_type") in _ROTARY or a.get("multi_latent_attention"),
    ),
    Unused(
        "reset_position_ids",
        "this model does not read position ids, and keeping documents apart is the job of "
        "--dataloader-inter-document-masking",
        _resets_positions,
    ),
    Unused("rotary_scaling_factor mscale mscale_all_dim", "only read with --position-embedding-type yarn",
        lambda a: a.get("multi_latent_attention") or a.get("position_embedding_type") == "yarn"),
    Unused("mrope_section", "for images and text", lambda a: a.get("position_embedding_type") == "mrope"),
    Unused("glu_linear_offset activation_func_clamp_value activation_func_tanh_clamp_scale_linear",
        "only read with --swiglu or --quick-geglu", lambda a: a.get("swiglu") or a.get("quick_geglu")),
    _needs("qk_clip_*", "--qk-clip", "qk_clip"),
    _needs("apply_wd_to_qk_layernorm", "--qk-layernorm", "qk_layernorm"),
    _needs("rmsnorm_weight_decay_mult", "--normalization RMSNorm", "normalization", "RMSNorm"),
    _needs("decoupled_min_lr", "--decoupled-lr", "decoupled_lr"),
    Unused("lr_warmup_init", "only read with --lr-warmup-iters",
        lambda a: any(a.get(f"lr_warmup_{unit}") for unit in ("iters", "samples", "fraction"))),
    _needs("step_lr_rescale_warmup_samples", "--step-lr-rescale-schedule", "step_lr_rescale_schedule"),
    _needs("data_sharding", "--dataloader-type cyclic", "dataloader_type", "cyclic"),
    Unused("sft_*", "only read with --sft",
        lambda a: a.get("sft") or a.get("use_varlen_dataset") or a.get("tokenizer_type") == "SFTTokenizer"),
    _needs("varlen_*", "--use-varlen-dataset", "use_varlen_dataset"),
    _needs("muon_* moe_router_skip_muon", "--optimizer muon",
        "optimizer", "muon", "dist_muon", "adaptive_muon"),
    _needs("sgd_momentum", "--optimizer sgd", "optimizer", "sgd"),
    Unused("lion_*", "only read with --optimizer lion",
        lambda a: "lion" in (a.get("optimizer"), a.get("muon_scalar_optimizer"))),
    Unused("adam_*", "not read with --optimizer sgd", lambda a: a.get("optimizer") != "sgd"),
    _needs("lr_wsd_*", "--lr-decay-style WSD", "lr_decay_style", "WSD"),
    _needs("initial_loss_scale min_loss_scale loss_scale_window hysteresis", "--fp16", "fp16"),
    _needs("profile_step_* use_pytorch_profiler pytorch_profiler_*", "--profile", "profile"),
    Unused("profile_ranks", "only read with --profile", lambda a: a["profile"] or a["record_memory_history"]),
    _needs("wandb_*", "--wandb-project", "wandb_project"),
    _needs("logits_save_*", "--logits-save-dir", "logits_save_directory"),
    _needs("logits_load_*", "--logits-load-dir", "logits_load_directory"),
    _needs("inprocess_*", "--inprocess-restart", "inprocess_restart"),
    _needs("recompute_method recompute_num_layers", "--recompute-granularity full",
        "recompute_granularity", "full"),
    _needs("recompute_modules", "--recompute-granularity selective", "recompute_granularity", "selective"),
    Unused("vocab_file merge_file", "this tokenizer has its own vocabulary", _reads_vocabulary_files),
    _needs("tiktoken_*", "--tokenizer-type TikTokenizer", "tokenizer_type", "TikTokenizer"),
    _needs("null_tokenizer_*", "--tokenizer-type NullTokenizer", "tokenizer_type", "NullTokenizer"),
    Unused("tokenizer_model", "this --tokenizer-type has no such file",
        lambda a: a.get("tokenizer_type") not in (*_VOCABULARY_FILES, "NullTokenizer")),
    Unused("vocab_size", "the tokenizer sets the size; --padded-vocab-size makes the embedding larger",
        lambda a: a.get("tokenizer_type") in ("NullTokenizer", "TikTokenizer") or not a["pad_vocab_size"]
        or a["moe_num_hash_layers"] or a["dirgeo_chose_vocab_size"]),
)  # fmt: skip

REFUSED = {
    "yaml_cfg": "It replaces all other flags, including the edit's. Pass the settings as flags",
    "init_method_xavier_uniform": "Megatron fails on it. Use --init-method-std",
    "adlr_autoresume": "It is for NVIDIA's own cluster. On any other, it ends the run at once. Drop it",
    "lazy_mpu_init": "It is for a program that creates the process groups itself. Drop it",
    "inference_rng_tracker": "It would give every tensor-parallel rank the same dropout. Drop it",
    "perform_rl_step": "This script pretrains. Drop it",
    "vision_pretraining": "This script trains a GPT. Drop it",
}
"""The arguments that cannot work in this script -> the remedy."""


def why_unused(name: str, arguments: Arguments) -> str | None:
    """Return why an argument does nothing in a run with `arguments`, or None if it is read."""
    for unused in UNUSED:
        if is_among(name, unused.names) and not (unused.unless and unused.unless(arguments)):
            return unused.reason
    setting = SETTINGS.get(name)
    if setting and setting.ignored:
        return "Megatron never reads it"
    if setting and setting.needs and not arguments.get(setting.needs):
        return f"only read with {flag_of(setting.needs)}"
    return None
