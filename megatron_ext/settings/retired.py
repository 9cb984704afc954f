"""List the arguments that checkpoints of Megatron 0.9 to 0.20 hold and that the pinned release lacks.

Every run saved their defaults, so without this list each older checkpoint would cause a warning.
"""

from collections.abc import Mapping
from typing import Any

from .setting import LATENT_BETAS
from .table import EXECUTION, FUNCTION, TRAINING, rows

# fmt: off
_ROWS = (
    *rows(FUNCTION, """
        use_legacy_models retro_add_retriever modelopt_enabled enable_gpt_oss export_qk_l2_norm
        export_moe_apply_probs_on_input""", exportable=False),
    *rows(TRAINING, "legacy_tokenizer tokenizer_hf_include_special_tokens tokenizer_hf_use_fast"),
    # How a run was computed
    *rows(EXECUTION, """
        async_tensor_model_parallel_allreduce create_all_gather_group enable_gloo_process_groups
        hybrid_context_parallel keep_fp8_transpose_cache_when_using_custom_fsdp logits_load_dir
        logits_load_kd_loss_alpha logits_load_prefetch_factor logits_save_dir logits_save_top_p_min_k
        moe_extended_tp moe_ncclep_static_shape moe_use_legacy_grouped_gemm muon_use_nesterov
        no_weight_decay_cond_type renormalize_blend_weights s3_cache_path scatter_gather_tensors_in_pipeline
        standalone_embedding_stage tokenizer_metadata use_layer_wise_distributed_optimizer
        use_layer_wise_param_layout"""),
    # What only other models, or reinforcement learning and inference, read
    *rows(EXECUTION, """
        bert_load biencoder_projection_dim biencoder_shared_query_context_model block_data_path
        consumed_train_bins disable_chunked_prefill disable_mamba_mem_eff_path embedding_path
        encoder_pipeline_model_parallel_size encoder_tensor_model_parallel_size evidence_data_path
        grpo_default_temperature grpo_default_top_p grpo_samples_per_iteration hybrid_attention_ratio
        hybrid_mlp_ratio ict_head_size ict_load indexer_batch_size indexer_log_interval
        inference_disable_ep_consensus inference_dynamic_batching_buffer_guaranteed_fraction
        inference_dynamic_batching_buffer_overflow_factor inference_dynamic_batching_chunk_size
        inference_dynamic_batching_cuda_graph_max_tokens inference_dynamic_batching_max_requests_override
        inference_dynamic_batching_max_tokens_override inference_max_batch_size
        inference_wandb_logging_step_interval langrl_external_server
        langrl_inference_server_conversation_template langrl_inference_server_type
        pipeline_model_parallel_split_rank query_in_block_prob retriever_report_topk_accuracies
        retriever_score_scaling retriever_seq_length retro_attention_gate retro_bert_tokenizer_type
        retro_bert_vocab_file retro_block_size retro_chunk_length retro_cyclic_train_iters
        retro_encoder_attention_dropout retro_encoder_hidden_dropout retro_encoder_layers retro_neighbor_dirs
        retro_num_neighbors retro_num_retrieved_chunks retro_project_dir retro_split_preprocessing
        retro_verify_neighbor_count rl_calculate_intra_group_similarity rl_enforce_generation_order
        rl_generation_batch_size rl_kv_cache_management_mode rl_num_parallel_generation_batches
        rl_num_parallel_generations rl_offload_inference_model_weights_when_idle
        rl_offload_kv_cache_during_training rl_parallel_generation_tasks rl_persist_cuda_graphs
        rl_remove_kv_cache_during_training rl_reset_cuda_graphs rl_sequence_packing_bin_size titles_data_path
        use_one_sent_docs"""),
    # What Megatron's own script adds wherever ModelOpt is installed. It reads them under `modelopt_enabled`.
    *rows(EXECUTION, "export_model_type export_kv_cache_quant export_real_quant_cfg finetune_data_split"),
)
# fmt: on
RETIRED = {row.name: row for row in _ROWS}

_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "tokenizer_special_tokens": "special_tokens",
    "tiktoken_special_tokens": "special_tokens",
}


def in_todays_terms(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the arguments of an older release to the names and meanings of the pinned release."""
    arguments = {name: value for name, value in saved.items() if name not in _RENAMED}
    for old, new in _RENAMED.items():
        if old in saved and arguments.get(new) is None:
            arguments[new] = saved[old]
    for field, argument in LATENT_BETAS.items():  # an import saves only the config's field
        if field in saved and arguments.get(argument) is None:
            arguments[argument] = saved[field]
    # Releases 0.15 and 0.16 added no special tokens unless they were asked to.
    if saved.get("legacy_tokenizer") is False and not saved.get("tokenizer_hf_include_special_tokens"):
        arguments.setdefault("tokenizer_hf_no_include_special_tokens", True)
    return arguments
