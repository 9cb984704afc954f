"""List every argument and model config field of megatron-core 0.21.0, with what dirgeo knows of it.

A test fails when Megatron has a setting that is not here. A name that ends in `*` stands for all the names
that begin so and have no row of their own. `scripts/generate_docs.py` writes the docs' tables from this one.
"""

from dataclasses import replace
from typing import Any

from ..geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP
from .setting import EXCLUDE_SELF, RESIDUAL, VALUE, Conflict, Effect, Setting

SHAPE, FUNCTION, TRAINING, EXECUTION, BOOKKEEPING = Effect


def lookup(name: str) -> Setting | None:
    """Return a setting's row, or None if Megatron has no such setting."""
    keys = (name, *(f"{name[:length]}*" for length in range(len(name), 0, -1)))
    return next((replace(SETTINGS[key], name=name) for key in keys if key in SETTINGS), None)


def uses_te_attention(config: Any) -> bool:
    """Tell whether a `TransformerConfig` runs Transformer Engine's attention."""
    return config.transformer_impl != "local" and value_name(config.attention_backend) != "local"


def value_name(value: Any) -> Any:
    """Return an enum's name, and any other value as it is."""
    return getattr(value, "name", value)


def _rows(effect: Effect, names: str, *conflicts: Conflict, **columns: Any) -> list[Setting]:
    return [Setting(name, effect, conflicts=conflicts, **columns) for name in names.split()]


def _offloading(site: str, norm: str) -> Conflict:
    def when(config: Any) -> bool:
        return config.fine_grained_activation_offloading and norm in (config.offload_modules or ())

    reason = "it frees the stream that the edit's backward reads"
    return Conflict((site,), reason, f"Take {norm} off the list", f"--offload-modules {norm}", when)


_GPT_BUILDER = "megatron.training.models.gpt.GPTModelBuilder"
_LOSSES_ONLY = (None, "none", "aux_loss", "seq_aux_loss", "global_aux_loss")
_MOE_ONLY: dict[str, Any] = {"needs": "num_experts", "exportable": False}
_NO_CORE_ATTENTION = Conflict(VALUE, "it never calls core attention")
_NO_RESIDUAL_ADD = Conflict(RESIDUAL, "it replaces the residual add")
_OTHER_LOGITS = "the kernel's logits would not be scale·q·k"

# fmt: off
ROWS = (
    # The model, as far as an export converts it
    *_rows(SHAPE, """
        num_layers encoder_num_layers decoder_num_layers hidden_size ffn_hidden_size num_attention_heads
        group_query_attention num_query_groups kv_channels max_position_embeddings vocab_size
        padded_vocab_size make_vocab_size_divisible_by pad_vocab_size should_pad_vocab gated_linear_unit
        num_experts num_moe_experts moe_layer_freq moe_ffn_hidden_size"""),
    *_rows(FUNCTION, """
        normalization layernorm_epsilon layernorm_zero_centered_gamma qk_layernorm add_bias_linear
        add_qkv_bias untie_embeddings_and_output_weights share_embeddings_and_output_weights swiglu
        quick_geglu squared_relu activation_func bias_gelu_fusion bias_activation_fusion
        position_embedding_type rotary_base rotary_percent rotary_interleaved
        rotary_seq_len_interpolation_factor seq_len_interpolation_factor use_rope_scaling rope_scaling
        window_size window_attn_skip_freq"""),
    *_rows(FUNCTION, "rope_scaling_factor", needs="use_rope_scaling"),
    *_rows(FUNCTION, "moe_router_topk moe_router_pre_softmax", needs="num_experts"),
    # What no Hugging Face family has
    *_rows(SHAPE, """
        hybrid_layer_pattern hybrid_override_pattern is_hybrid_model heterogeneous_layers_config_path
        heterogeneous_layers_config_encoded_json heterogeneous_block_specs multi_latent_attention
        attention_output_gate wide_residual_num_streams""", exportable=False),
    *_rows(FUNCTION, """
        spec transformer_layer_spec yaml_cfg transformations restore_modelopt_state use_mup softmax_scale
        qk_l2_norm no_rope_freq glu_linear_offset activation_func_clamp_value
        activation_func_tanh_clamp_scale""", exportable=False),
    *_rows(FUNCTION, "apply_residual_connection_post_layernorm", exportable=False, ignored=True),
    *_rows(FUNCTION, "_builder_", exportable=False, off=(None, _GPT_BUILDER)),
    *_rows(SHAPE, "moe_shared_expert_intermediate_size moe_latent_size moe_num_hash_layers", **_MOE_ONLY),
    *_rows(FUNCTION, """
        moe_router_group_topk moe_router_topk_limited_devices moe_router_enable_expert_bias
        moe_router_force_load_balancing moe_router_force_biased moe_expert_capacity_factor
        moe_apply_probs_on_input""", **_MOE_ONLY),
    *_rows(FUNCTION, "moe_router_score_function", off=(None, "softmax"), **_MOE_ONLY),
    *_rows(FUNCTION, "moe_router_topk_scaling_factor", off=(None, 1), **_MOE_ONLY),
    *_rows(TRAINING, "moe_router_load_balancing_type", off=_LOSSES_ONLY, **_MOE_ONLY),
    # The details of those features
    *_rows(FUNCTION, """
        q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim output_projection_groups
        output_projection_lora_rank attention_latent_norm_epsilon rope_type rotary_scaling_factor
        original_max_position_embeddings mscale mscale_all_dim beta_fast beta_slow
        mla_proj_use_quantization""", needs="multi_latent_attention"),
    *_rows(FUNCTION, "dsa_* csa_* linear_* gdn_* gdp_*", needs="experimental_attention_variant"),
    *_rows(FUNCTION, "mamba_*", needs="is_hybrid_model"),
    *_rows(FUNCTION, "mhc_*", needs="enable_mhc_connections"),
    *_rows(FUNCTION, "mup_*", needs="use_mup"),
    *_rows(FUNCTION, "wide_residual_*", needs="wide_residual_num_streams"),
    *_rows(FUNCTION, """
        moe_router_num_groups moe_shared_expert_gate moe_shortcut_post_norm moe_token_drop_policy
        moe_token_dropping moe_use_norm_before_up_proj moe_pad_expert_input_to_capacity
        hash_moe_vocab_size""", needs="num_experts"),
    *_rows(FUNCTION, "yarn_* mrope_section relative_attention_* activation_func_tanh_clamp_scale_linear"),
    # What some site of the edit cannot run under
    *_rows(FUNCTION, "experimental_attention_variant", _NO_CORE_ATTENTION, exportable=False, zero_stages=()),
    *_rows(EXECUTION, "flash_decode cache_mla_latents", _NO_CORE_ATTENTION),
    *_rows(EXECUTION, "use_kitchen_attention", Conflict(VALUE, "it replaces core attention")),
    *_rows(EXECUTION, "fp8_multi_head_attention use_fused_mla_q_uproj use_fused_mla_kv_rope_quant",
        Conflict(VALUE, "attention would see quantised tensors", shown="{name}")),
    *_rows(TRAINING, "attention_dropout",
        Conflict(EXCLUDE_SELF, "a fused kernel does not say whether it dropped the diagonal",
            "Pass --attention-dropout 0 (Megatron's default is 0.1)", "--{flag} {value}")),
    *_rows(EXECUTION, "attention_cp_layout",
        Conflict(EXCLUDE_SELF, "it reads the log-sum-exp only in the zigzag layout", "Drop the flag",
            "--{flag} contiguous",
            lambda c: c.attention_cp_layout == "contiguous" and c.context_parallel_size > 1)),
    *_rows(EXECUTION, "fp8_dot_product_attention", Conflict(EXCLUDE_SELF, _OTHER_LOGITS, shown="{name}")),
    *_rows(FUNCTION, "attn_logit_softcapping",
        Conflict(EXCLUDE_SELF, _OTHER_LOGITS), exportable=False, off=(None,)),
    *_rows(FUNCTION, "softmax_type",
        Conflict(EXCLUDE_SELF, "sinks are untested", "Set it to vanilla"), exportable=False,
        off=(None, "vanilla")),
    *_rows(EXECUTION, "batch_invariant_mode", Conflict(EXCLUDE_SELF, "it needs another kernel")),
    *_rows(EXECUTION, "attention_backend",
        Conflict(EXCLUDE_SELF, "only Transformer Engine's fused kernel gives its log-sum-exp",
            "Pass --attention-backend fused", "--{flag} {value}",
            lambda c: uses_te_attention(c) and value_name(c.attention_backend) != "fused")),
    *_rows(EXECUTION, "params_dtype",
        Conflict(EXCLUDE_SELF, "its fused kernel takes 16 bits", "Pass --bf16 or --transformer-impl local",
            "fp32 on Transformer Engine", lambda c: uses_te_attention(c) and not (c.bf16 or c.fp16))),
    *_rows(SHAPE, "enable_mhc_connections wide_residual", _NO_RESIDUAL_ADD, exportable=False),
    *_rows(EXECUTION, "inference_fuse_tp_communication", _NO_RESIDUAL_ADD),
    *_rows(FUNCTION, "moe_shortcut_connection",
        Conflict(RESIDUAL, "it reorders the residual adds"), exportable=False),
    *_rows(EXECUTION, "offload_modules",
        _offloading(RESIDUAL_ATTN, "attn_norm"), _offloading(RESIDUAL_MLP, "mlp_norm")),
    # What ZeRO cannot run under: these use Megatron's optimizer or its gradient buffers, or pass ZeRO's hooks
    *_rows(EXECUTION, "use_distributed_optimizer", zero_stages=(), zero_key='"stage": 1'),
    *_rows(EXECUTION, "use_torch_fsdp2 use_megatron_fsdp", zero_stages=(), zero_key='"stage": 3'),
    *_rows(EXECUTION, "overlap_grad_reduce", zero_stages=(), zero_key='"overlap_comm"'),
    *_rows(EXECUTION, "optimizer_cpu_offload", zero_stages=(), zero_key='"offload_optimizer"'),
    *_rows(EXECUTION, """
        mtp_detach_heads qk_clip optimizer_cuda_graph delay_wgrad_compute init_model_with_meta_device
        overlap_dispatch_backward_with_experts_wgrad overlap_moe_expert_parallel_comm""", zero_stages=()),
    *_rows(TRAINING, "embedding_min_norm load_main_params_from_ckpt moe_use_upcycling freeze_all_layers",
        zero_stages=()),
    *_rows(BOOKKEEPING, """
        log_num_zeros_in_grad tensor_metrics save_wgrads_interval ckpt_convert_format
        inprocess_restart""", zero_stages=()),
    # These read whole weights, which stage 3 has partitioned
    *_rows(BOOKKEEPING, "log_params_norm save_params_interval check_weight_hash_across_dp_replicas_interval",
        zero_stages=(1, 2)),
    *_rows(EXECUTION, "moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size",
        zero_stages=(1, 2)),
    # What Megatron never reads
    *_rows(EXECUTION, """
        dino_* bert_embedder_type classes_fraction data_per_class_fraction deprecated_use_mcore_models
        dist_ckpt_save_pre_mcore_014 enable_full_sharding_in_hsdp exit_signal_handler_for_dataloader
        head_lr_mult iter_per_epoch langrl_env_config mask_factor mask_prob max_tokens_to_oom num_channels
        num_classes onnx_safe openai_gelu output_bert_embeddings short_seq_prob swin_backbone_type
        use_flash_attn vision_backbone_type vocab_extra_ids""", ignored=True),
    # All the others
    *_rows(BOOKKEEPING, """
        adlr_* app_tag_* async_* ckpt_* consumed_* dist_ckpt_* distributed_timeout_* exit_* flight_recorder_*
        inprocess_* log_* moe_routing_trace_* non_persistent_* one_logger_* otel_* profile* pytorch_profiler_*
        replication* save_* straggler_* tensorboard_* timing_log_* wandb_*
        _is_global_batch_size_explicitly_specified _target_ auto_detect_ckpt_format calc_ft_timeouts
        config_logger_dir curr_iteration data_cache_path disable_msc_deprecated disable_straggler_on_startup
        distrib_optim_fully_reshardable_mem_efficient dump_param_to_param_group_map enable_ft_package
        enable_msc enable_one_logger extra_checkpoint_metadata ft_num_warmup_iters iteration local_rank
        logging_level memory_snapshot_path moe_per_layer_logging no_save_optim no_save_rng
        num_floating_point_operations_so_far nvtx_ranges object_storage_cache_path rank record_memory_history
        record_shapes result_rejected_tracker_filename run_workload_inspector_server save timers transformer
        use_dist_ckpt use_dist_ckpt_deprecated use_persistent_ckpt_worker use_pytorch_profiler
        verify_integrity"""),
    *_rows(TRAINING, """
        adam_* dataloader_* error_injection_* eval_* fault_injector_* fim_* grpo_* lion_* logits_* lr_*
        moe_router_quantile_* muon_* null_tokenizer_* rl_* sft* step_* tiktoken_* tokenizer_* varlen_*
        allow_ambiguous_pad_tokens apply_query_key_layer_scaling apply_wd_to_qk_layernorm batch_size
        calculate_per_token_loss chat_template ckpt_step clip_grad data_args_path data_path data_sharding
        decoder_seq_length decoupled_lr decoupled_min_lr decrease_batch_size_if_needed do_test do_train
        do_valid encoder_seq_length end_weight_decay eod_mask_loss finetune freeze_base_model_for_mtp
        full_validation global_batch_size hidden_dropout hysteresis initial_loss_scale iterations_to_skip load
        loss_scale loss_scale_window lr max_seq_length_per_sample max_steps merge_file metadata_path
        micro_batch_size mid_level_dataset_surplus min_loss_scale min_lr mock_data moe_aux_loss_coeff
        moe_router_bias_update_rate moe_router_qb_num_bins moe_router_skip_muon moe_upcycling_granularity
        moe_z_loss_coeff multiple_validation_sets no_load_optim no_load_rng optimizer override_ckpt_iteration
        override_opt_param_scheduler per_dataset_sequences_path per_split_data_args_path perform_rl_step
        phase_transition_iterations pretrained_checkpoint rampup_batch_size reset_attention_mask
        reset_position_ids rmsnorm_weight_decay_mult seed seq_length sgd_momentum skip_train
        skipped_train_samples special_tokens split start_eval_at_iter start_weight_decay test_data_path
        train_data_path train_full_dataset train_iters train_samples use_checkpoint_args
        use_checkpoint_opt_param_scheduler use_tokenizer_model_from_checkpoint_args valid_data_path
        validation_set_names vocab_file warmup weight_decay weight_decay_incr_style"""),
    *_rows(EXECUTION, """
        account_for_* align_* batch_invariant_* batch_p2p_* check_* cpu_offloading* cross_entropy_*
        cuda_graph_* data_parallel_* ddp_* disable_* embedding_init_* exp_avg_* expert_* fine_grained_* fp4*
        fp8* fsdp_* gradient_* gtp_* high_priority_* inference_* init_method* keep_* manual_gc*
        megatron_fsdp_* mlp_chunks_* moe_flex_* moe_hybridep_* moe_megakernel_* moe_paged_stash* moe_permute_*
        moe_router_padding_* moe_single_grouped_* mtp_* nccl_* num_layers_* overlap_* pin_* pipeline_*
        qk_clip* recompute_* refit_* tensor_parallel_* tp_comm_* triton_autotune_* use_fused_*
        use_grouped_gemm_* vision_* _cpu_offloading_context accumulate_allreduce_grads_in_fp32
        activation_func_fp8_input_store activation_offload_fraction add_position_embedding apply_rope_fusion
        attention_softmax_in_fp32 autocast_dtype barrier_with_L1_time batch_parallel_size bert_binary_head
        bf16 bias_dropout_fusion bias_swiglu_fusion checkpoint_activations clone_scatter_output_in_embedding
        context_parallel_size coordinator_host cp_comm_type create_attention_mask_in_dataloader
        create_separate_param_all_gather_groups deallocate_pipeline_outputs decode_only_cuda_graphs
        decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers defer_embedding_wgrad_compute
        delay_offload_until_cuda_graph delta_offload_bytes_across_pp_ranks deterministic_mode
        disagg_kv_transport_backend distribute_saved_activations distributed_backend dynamic_context_parallel
        empty_unused_memory_level enable_autocast enable_chunked_prefill enable_cuda_graph enable_experimental
        ep_overlap_early_attn_memory_release experimental_attention_variant_loss_scale_func
        external_cuda_graph external_gpu_device_mapping fake_process_group finalize_model_grads_func
        first_last_layers_bf16 flash_attention_version fp16 fp16_lm_cross_entropy fp32_residual_connection
        fused_residual_rmsnorm fused_single_qkv_rope gpu_sniff_test_interval grad_reduce_in_bf16
        grad_scale_func grad_sync_func hetereogenous_dist_checkpoint hfsdp_param_gather_overlap
        hierarchical_context_parallel_sizes host img_h img_w kitchen_attention_backend
        kv_cache_management_mode layer_wise_param_layout lazy_mpu_init log_max_attention_logit logit_dtype
        main_grads_dtype main_params_dtype mask_type masked_softmax_fusion max_seqlen_per_dp_cp_rank
        memory_efficient_layer_norm microbatch_group_size_per_vp_stage min_dynamic_context_parallel_size
        min_offloaded_tensor_size mla_down_proj_fusion mmap_bin_files model_parallel_size model_type
        moe_combine_bwd_dtype moe_deepep_num_sms moe_dispatch_fwd_dtype moe_enable_deepep
        moe_enable_routing_replay moe_ep_invariant_combine moe_expert_rank_capacity_factor moe_grad_scale_func
        moe_grouped_gemm moe_input_jitter_eps moe_layer_recompute moe_ncclep_zero_copy
        moe_pad_experts_for_cuda_graph_inference moe_router_aux_loss_fusion moe_router_dtype moe_router_fusion
        moe_shared_expert_overlap moe_shortcut_disable_mtp moe_shortcut_parallel moe_token_dispatcher_type
        moe_training_matches_inference moe_use_grouped_tensor moe_virtual_expert_load_balance
        no_persist_layer_norm no_sync_func num_dataset_builder_threads num_distributed_optimizer_instances
        num_microbatches_with_partial_activation_checkpoints num_speculative_tokens
        num_virtual_stages_per_pipeline_rank num_workers offset_sampling_seed_by_dp_rank
        optimizer_offload_fraction outer_dp_sharding_strategy output_layer_init_method
        pad_packed_seq_alignment parallel_output param_sync_func patch_dim perform_initialization
        persist_layer_norm persistent_workers post_wrap_hooks pre_wrap_hooks quant_recipe rerun_mode
        residual_stream_recompute_num_layers reuse_grad_buf_for_mxfp8_param_ag rmsnorm_impl sample_rate
        scatter_embedding_sequence_parallel sequence_packing_scheduler sequence_parallel sharp_enabled_group
        skip_sync_grad_norm_across_mp spiky_loss_factor static_kv_memory_pointers stream_ckpt_dequant
        strict_fsdp_dtensor_load suggested_communication_unit_size symmetric_ar_type te_precision_config_file
        te_rng_tracker tensor_model_parallel_size test_mode torch_fsdp2_reshard_after_forward tp_only_amax_red
        train_sync_interval transformer_impl transformer_pipeline_model_parallel_size trust_remote_code
        use_arbitrary_attention_mask use_cpu_initialization use_custom_fsdp use_gigatoken
        use_gloo_process_groups use_inference_optimized_layers use_kitchen use_legacy_static_engine
        use_mamba_mem_eff_path use_mp_args_from_checkpoint_args use_precision_aware_optimizer
        use_ring_exchange_p2p use_rotary_position_embeddings use_sharp use_te_activation_func
        use_te_rng_tracker use_torch_optimizer_for_cpu_offload use_tp_pp_dp_mapping
        use_transformer_engine_op_fuser use_varlen_dataset variable_seq_lengths
        virtual_pipeline_model_parallel_size wgrad_deferral_limit world_size"""),
)
# fmt: on
SETTINGS = {row.name: row for row in ROWS}
