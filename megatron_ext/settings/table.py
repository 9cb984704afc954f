"""List every argument and model config field of megatron-core 0.21.0, with what dirgeo knows of it.

A test fails when Megatron has a setting that is not here. `lr_{decay_iters decay_style}` stands for
`lr_decay_iters lr_decay_style`. `scripts/generate_docs.py` writes the docs' tables from this one.
"""

import re
from dataclasses import replace
from typing import Any

from ..geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP
from .hybrids import has_other_attention
from .setting import EXCLUDE_SELF, RESIDUAL, VALUE, Conflict, Effect, Setting

SHAPE, FUNCTION, TRAINING, EXECUTION, BOOKKEEPING = Effect


def uses_te_attention(config: Any) -> bool:
    """Tell whether a `TransformerConfig` runs Transformer Engine's attention."""
    return config.transformer_impl != "local" and value_name(config.attention_backend) != "local"


def uses_cuda_graphs(settings: Any) -> bool:
    """Tell whether the layers run in CUDA graphs, from a `TransformerConfig` or from the arguments.

    Megatron translates the older flags into `cuda_graph_impl` only when it validates the arguments.
    """
    given = vars(settings)
    scopes = given.get("cuda_graph_scope_deprecated") or given.get("cuda_graph_modules") or ()
    by_older_flag = given.get("enable_cuda_graph") or given.get("external_cuda_graph")
    return settings.cuda_graph_impl != "none" or bool(by_older_flag) or "full_iteration" in scopes


def value_name(value: Any) -> Any:
    """Return an enum's name, and any other value as it is."""
    return getattr(value, "name", value)


def rows(effect: Effect, names: str, *conflicts: Conflict, **columns: Any) -> list[Setting]:
    groups = re.findall(r"(\w+)(?:\{([^}]*)\})?", names)
    expanded = (start + end for start, ends in groups for end in ends.split() or [""])
    return [Setting(name, effect, conflicts=conflicts, **columns) for name in expanded]


def _offloading(site: str, norm: str) -> Conflict:
    def when(config: Any) -> bool:
        return config.fine_grained_activation_offloading and norm in (config.offload_modules or ())

    reason = "it frees the residual stream, which the edit's backward pass reads"
    return Conflict(
        (site,), reason, f"Remove {norm} from --offload-modules", f"--offload-modules {norm}", when
    )


_GPT_BUILDER = "megatron.training.models.gpt.GPTModelBuilder"
_LOSSES_ONLY = (None, "none", "aux_loss", "seq_aux_loss", "global_aux_loss")
_MOE_ONLY: dict[str, Any] = {"needs": "num_experts", "exportable": False}
_NO_CORE_ATTENTION = Conflict(VALUE, "it never calls core attention")
_NO_RESIDUAL_ADD = Conflict(RESIDUAL, "it replaces the residual add")
_OTHER_LOGITS = "the kernel's logits would not be scale·q·k"

# fmt: off
ROWS = (
    # The model, as far as an export converts it
    *rows(SHAPE, """
        num_layers encoder_num_layers decoder_num_layers hidden_size ffn_hidden_size group_query_attention
        num_query_groups max_position_embeddings vocab_size padded_vocab_size make_vocab_size_divisible_by
        pad_vocab_size should_pad_vocab gated_linear_unit num_experts num_moe_experts moe_layer_freq
        moe_ffn_hidden_size multi_latent_attention"""),
    *rows(FUNCTION, """
        num_attention_heads kv_channels normalization layernorm_epsilon layernorm_zero_centered_gamma
        qk_layernorm add_bias_linear add_qkv_bias untie_embeddings_and_output_weights
        share_embeddings_and_output_weights swiglu quick_geglu squared_relu activation_func
        position_embedding_type rotary_base rotary_percent rotary_interleaved
        rotary_seq_len_interpolation_factor seq_len_interpolation_factor use_rope_scaling rope_scaling
        no_rope_freq window_size window_attn_skip_freq"""),
    *rows(FUNCTION, """
        bias_gelu_fusion bias_activation_fusion use_te_activation_func use_transformer_engine_op_fuser""",
        unless=("swiglu", "squared_relu", "quick_geglu")),  # they turn the exact GELU into its tanh form
    *rows(FUNCTION, "rope_scaling_factor", needs="use_rope_scaling"),
    *rows(FUNCTION, """
        rotary_scaling_factor mscale mscale_all_dim yarn_{beta_fast beta_slow correction_range_round_to_int
        original_max_position_embeddings}"""),
    *rows(FUNCTION, """
        q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type beta_fast beta_slow
        original_max_position_embeddings dirgeo_no_query_norm""", needs="multi_latent_attention"),
    *rows(FUNCTION, """
        moe_router_{topk pre_softmax topk_scaling_factor enable_expert_bias num_groups group_topk}
        moe_shared_expert_gate""", needs="num_experts"),
    *rows(FUNCTION, "moe_router_score_function", off=(None, "softmax"), needs="num_experts"),
    *rows(SHAPE, "moe_shared_expert_intermediate_size", needs="num_experts"),
    *rows(SHAPE, "attention_output_gate"),
    *rows(FUNCTION, """
        use_mup softmax_scale qk_l2_norm glu_linear_offset activation_func_clamp_value
        activation_func_tanh_clamp_scale"""),
    *rows(FUNCTION, "softmax_type", off=(None, "vanilla")),
    *rows(FUNCTION, "apply_residual_connection_post_layernorm", ignored=True),
    *rows(FUNCTION, "moe_apply_probs_on_input", needs="num_experts"),
    *rows(FUNCTION, "moe_router_load_balancing_type", off=_LOSSES_ONLY, needs="num_experts"),
    # What cannot be exported
    *rows(SHAPE, """
        is_hybrid_model heterogeneous_layers_config_path
        heterogeneous_layers_config_encoded_json heterogeneous_block_specs
        wide_residual_num_streams""", exportable=False),
    *rows(FUNCTION, "spec transformer_layer_spec yaml_cfg transformations restore_modelopt_state",
        exportable=False),
    *rows(SHAPE, "hybrid_layer_pattern hybrid_override_pattern"),
    *rows(FUNCTION, "_builder_", exportable=False, off=(None, _GPT_BUILDER)),
    *rows(SHAPE, "moe_latent_size moe_num_hash_layers", **_MOE_ONLY),
    *rows(FUNCTION, """
        moe_router_topk_limited_devices moe_router_force_load_balancing moe_router_force_biased
        moe_expert_capacity_factor""", **_MOE_ONLY),
    # The details of those features
    *rows(FUNCTION, """
        output_projection_groups output_projection_lora_rank attention_latent_norm_epsilon
        mla_proj_use_quantization""", needs="multi_latent_attention"),
    *rows(FUNCTION, """
        csa_compress_ratios csa_compress_rotary_base csa_dense_mode csa_window_size dsa_fwd_use_dense_attn
        dsa_indexer_{head_dim k_norm_epsilon k_norm_fp32 kpool kpool_always_select_tail kpool_use_quantization
        loss_coeff mode n_heads qk_proj_use_quantization rope_interleaved rotate_activation scoring_relu
        skip_topk_offset topk topk_freq use_sparse_loss weights_proj_output_dtype
        weights_proj_use_quantization} dsa_kernel_backend dsa_reset_indexer_on_load"""),
    *rows(SHAPE, "linear_{attention_freq conv_kernel_dim}"),
    *rows(FUNCTION, "linear_{key_head_dim num_key_heads num_value_heads value_head_dim}"),
    *rows(EXECUTION, """
        gdn_{conv_pad_alignment gated_output_norm_fusion kernel_backend pre_gated_delta_rule_fusion}
        linear_cp_layout linear_cp_mode"""),
    *rows(FUNCTION, """
        mamba_{head_dim inference_conv_states_dtype inference_ssm_states_dtype kernel_backend num_groups
        num_heads replay_buffer_len replay_ssm state_dim
        training_ssm_states_dtype} gdp_{cutedsl_kernel g_clamp_value num_chunk_states_to_recompute
        num_householder}""", needs="hybrid_layer_pattern"),
    *rows(FUNCTION, """
        mhc_{fused_backend init_gating_factor keep_mappings_in_fp32 learned_output_contract
        norm_eps_inside_sqrt num_residual_streams recompute_attn_cuda_graph_split recompute_layer_num
        sinkhorn_iterations}""", needs="enable_mhc_connections"),
    *rows(FUNCTION, """
        mup_{attn_scale_power base_head_dim base_hidden_size embedding_mult output_mult
        width_mult}""", needs="use_mup"),
    *rows(FUNCTION, """
        wide_residual_{learned_retention retention_init retention_max_forget
        streamwise_sigmoid_init_scale}""", needs="wide_residual_num_streams"),
    *rows(FUNCTION, """
        moe_shortcut_post_norm moe_token_drop_policy
        moe_token_dropping moe_use_norm_before_up_proj moe_pad_expert_input_to_capacity
        hash_moe_vocab_size""", needs="num_experts"),
    *rows(FUNCTION, """
        activation_func_tanh_clamp_scale_linear mrope_section relative_attention_max_distance
        relative_attention_num_buckets"""),
    # What some site of the edit cannot run under
    *rows(FUNCTION, "experimental_attention_variant",
        replace(_NO_CORE_ATTENTION, shown="{flag} {value}", when=has_other_attention)),
    *rows(EXECUTION, "flash_decode cache_mla_latents", _NO_CORE_ATTENTION),
    *rows(EXECUTION, "use_kitchen_attention", Conflict(VALUE, "it replaces core attention")),
    *rows(EXECUTION, "fp8_multi_head_attention use_fused_mla_q_uproj use_fused_mla_kv_rope_quant",
        Conflict(VALUE, "attention would see quantised tensors", shown="{name}")),
    *rows(TRAINING, "attention_dropout",
        Conflict(EXCLUDE_SELF, "a fused kernel does not report whether it dropped a token's weight on itself",
            "Pass --attention-dropout 0 (Megatron's default is 0.1)", "{flag} {value}")),
    *rows(EXECUTION, "attention_cp_layout",
        Conflict(EXCLUDE_SELF, "it reads the log-sum-exp only in the zigzag layout", "Drop the flag",
            "{flag} contiguous",
            lambda c: c.attention_cp_layout == "contiguous" and c.context_parallel_size > 1)),
    *rows(EXECUTION, "fp8_dot_product_attention", Conflict(EXCLUDE_SELF, _OTHER_LOGITS, shown="{name}")),
    *rows(FUNCTION, "attn_logit_softcapping", Conflict(EXCLUDE_SELF, _OTHER_LOGITS), off=(None,)),
    *rows(EXECUTION, "batch_invariant_mode", Conflict(EXCLUDE_SELF, "it needs another kernel")),
    *rows(EXECUTION, "attention_backend",
        Conflict(EXCLUDE_SELF, "only Transformer Engine's fused kernel gives its log-sum-exp",
            "Pass --attention-backend fused", "{flag} {value}",
            lambda c: uses_te_attention(c) and value_name(c.attention_backend) != "fused")),
    *rows(EXECUTION, "params_dtype",
        Conflict(EXCLUDE_SELF, "its fused kernel needs bf16 or fp16",
            "Pass --bf16 or --transformer-impl local", "fp32 on Transformer Engine",
            lambda c: uses_te_attention(c) and not (c.bf16 or c.fp16))),
    *rows(SHAPE, "enable_mhc_connections wide_residual", _NO_RESIDUAL_ADD, exportable=False),
    *rows(EXECUTION, "inference_fuse_tp_communication", _NO_RESIDUAL_ADD),
    *rows(FUNCTION, "moe_shortcut_connection",
        Conflict(RESIDUAL, "it reorders the residual adds"), exportable=False),
    *rows(EXECUTION, "offload_modules",
        _offloading(RESIDUAL_ATTN, "attn_norm"), _offloading(RESIDUAL_MLP, "mlp_norm")),
    # What ZeRO cannot run under: these use Megatron's optimizer or gradient buffers, or bypass ZeRO's hooks
    *rows(EXECUTION, "use_distributed_optimizer", zero_stages=(), zero_key='"stage": 1'),
    *rows(EXECUTION, "use_torch_fsdp2 use_megatron_fsdp", zero_stages=(), zero_key='"stage": 3'),
    *rows(EXECUTION, "overlap_grad_reduce", zero_stages=(), zero_key='"overlap_comm"'),
    *rows(EXECUTION, "optimizer_cpu_offload", zero_stages=(), zero_key='"offload_optimizer"'),
    *rows(EXECUTION, """
        mtp_detach_heads qk_clip optimizer_cuda_graph delay_wgrad_compute init_model_with_meta_device
        overlap_dispatch_backward_with_experts_wgrad overlap_moe_expert_parallel_comm""", zero_stages=()),
    *rows(TRAINING, "embedding_min_norm load_main_params_from_ckpt moe_use_upcycling freeze_all_layers",
        zero_stages=()),
    *rows(BOOKKEEPING, """
        log_num_zeros_in_grad tensor_metrics save_wgrads_interval ckpt_convert_format
        inprocess_restart""", zero_stages=()),
    # These read complete weights, which stage 3 has partitioned
    *rows(BOOKKEEPING, "log_params_norm save_params_interval check_weight_hash_across_dp_replicas_interval",
        zero_stages=(1, 2)),
    *rows(EXECUTION, "moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size",
        zero_stages=(1, 2)),
    # What Megatron never reads
    *rows(EXECUTION, """
        bert_embedder_type classes_fraction data_per_class_fraction deprecated_use_mcore_models
        dino_{bottleneck_size freeze_last_layer head_hidden_size local_crops_number local_img_size
        norm_last_layer teacher_temp warmup_teacher_temp warmup_teacher_temp_epochs}
        dist_ckpt_save_pre_mcore_014 enable_full_sharding_in_hsdp exit_signal_handler_for_dataloader
        head_lr_mult iter_per_epoch langrl_env_config mask_factor mask_prob max_tokens_to_oom num_channels
        num_classes onnx_safe openai_gelu output_bert_embeddings short_seq_prob swin_backbone_type
        use_flash_attn vision_backbone_type vocab_extra_ids""", ignored=True),
    # All the others
    *rows(BOOKKEEPING, """
        _is_global_batch_size_explicitly_specified _target_ adlr_autoresume adlr_autoresume_interval
        app_tag_run_name app_tag_run_version async_{ckpt_cpu_priority ckpt_io_priority ckpt_use_cpu_shm save
        strategy write_results_mp_mode} auto_detect_ckpt_format calc_ft_timeouts ckpt_fully_parallel_{load
        load_exchange_algo load_per_rank_objects load_process_group save save_deprecated save_process_group}
        ckpt_{assume_constant_structure convert_save convert_update_legacy_dist_opt_format
        drop_redundant_extra_state format load_validate_sharding_integrity pg_tensors_cache_create
        pg_tensors_cache_path} config_logger_dir consumed_train_samples consumed_valid_samples curr_iteration
        data_cache_path disable_msc_deprecated disable_straggler_on_startup dist_ckpt_{format_deprecated
        optim_fully_reshardable strictness workers} distrib_optim_fully_reshardable_mem_efficient
        distributed_timeout_minutes distributed_timeout_seconds_after_init dump_param_to_param_group_map
        enable_{ft_package msc one_logger} exit_{duration_in_mins interval on_missing_checkpoint signal
        signal_handler signal_handler_for_training} extra_checkpoint_metadata flight_recorder_{dump_on_timeout
        dump_path extra_dump_on_exec include_only_active include_stack_trace trace_buffer_size}
        ft_num_warmup_iters inprocess_{active_world_size barrier_timeout completion_timeout empty_cuda_cache
        granularity hard_timeout heartbeat_interval heartbeat_timeout last_call_wait max_iterations
        monitor_process_interval monitor_thread_interval progress_watchdog_interval soft_timeout
        termination_grace_time} iteration local_rank log_{device_memory_used energy interval
        loss_scale_to_tensorboard memory_interval memory_to_tensorboard progress straggler throughput
        timers_to_tensorboard validation_ppl_to_tensorboard world_size_to_tensorboard} logging_level
        memory_snapshot_path moe_per_layer_logging moe_routing_trace_{capture_hidden_states capture_logits
        dump_weights max_training_iters path} no_save_optim no_save_rng non_persistent_{ckpt_type
        global_ckpt_dir local_ckpt_algo local_ckpt_dir save_interval} num_floating_point_operations_so_far
        nvtx_ranges object_storage_cache_path one_logger_{async project run_name} otel_enabled
        otel_service_name otel_span_groups profile profile_{ranks step_end step_start}
        pytorch_profiler_collect_{callstack chakra shapes} rank record_memory_history record_shapes
        replication replication_factor replication_jump result_rejected_tracker_filename
        run_workload_inspector_server save save_{activations_interval dgrads_interval interval retain_interval
        tokenizer_assets tokens_per_expert_interval} straggler_ctrlr_port straggler_minmax_count
        tensorboard_{dir log_interval queue_size} timers timing_log_level timing_log_option transformer
        use_dist_ckpt use_dist_ckpt_deprecated use_persistent_ckpt_worker use_pytorch_profiler
        verify_integrity wandb_{entity exp_name project run_id save_dir}"""),
    *rows(TRAINING, """
        adam_beta1 adam_beta2 adam_eps allow_ambiguous_pad_tokens apply_query_key_layer_scaling
        apply_wd_to_qk_layernorm batch_size calculate_per_token_loss chat_template ckpt_step clip_grad
        data_args_path data_path data_sharding dataloader_{defer_npy_index_mmap fast_cache_load
        inter_document_masking type} decoder_seq_length decoupled_lr decoupled_min_lr
        decrease_batch_size_if_needed do_test do_train do_valid encoder_seq_length end_weight_decay
        eod_mask_loss error_injection_rate error_injection_type eval_{empty_cuda_cache global_batch_size
        interval iters micro_batch_size} fault_injector_{delay_start_iteration fault_delay fault_probabilities
        fault_types mtti_seconds num_ranks offset_seconds ranks seed} fim_{data eod_token fragment_rate
        middle_token no_prefix pad_token prefix_token rate split_sample spm_rate suffix_token} finetune
        freeze_base_model_for_mtp full_validation global_batch_size grpo_{clamp_eps_lower clamp_eps_upper
        entropy_term_weight filter_groups_with_same_reward group_size iterations kl_beta prompts_per_step}
        hidden_dropout hysteresis initial_loss_scale iterations_to_skip lion_beta1 lion_beta2 load
        logits_{load_decode_threads load_directory load_ignore_errors load_ignore_hash load_loss_alpha
        load_msc_prefetch_depth save_directory save_dtype save_min_k save_top_k save_top_p} loss_scale
        loss_scale_window lr lr_decay_{iters samples style} lr_warmup_{fraction init iters samples}
        lr_wsd_decay_{iters samples style} max_seq_length_per_sample max_steps merge_file metadata_path
        micro_batch_size mid_level_dataset_surplus min_loss_scale min_lr mock_data moe_aux_loss_coeff
        moe_router_{bias_update_rate qb_num_bins quantile_balancing_ema quantile_balancing_estimation_scope
        skip_muon} moe_upcycling_granularity moe_z_loss_coeff multiple_validation_sets muon_{coefficient_type
        concurrent_groups extra_scale_factor fp32_matmul_prec momentum nesterov ns_batch_size num_ns_steps
        scalar_optimizer scale_mode split_mla_qkv split_qkv split_qkv_per_head tp_mode use_syrk} no_load_optim
        no_load_rng null_tokenizer_eod_id null_tokenizer_pad_id optimizer override_ckpt_iteration
        override_opt_param_scheduler per_dataset_sequences_path per_split_data_args_path perform_rl_step
        phase_transition_iterations pretrained_checkpoint rampup_batch_size reset_attention_mask
        reset_position_ids rl_{consumption_granularity default_temperature default_top_k default_top_p
        durable_rollout_bank generation_lag importance_sampling_truncation_coef
        inference_expert_model_parallel_size inference_expert_tensor_model_parallel_size
        inference_logprobs_is_correction inference_model_unified_memory_level inference_parsers
        inference_pipeline_model_parallel_size inference_tensor_model_parallel_size max_inflight_requests
        offload_inference_model_weights offload_optimizer_during_inference partial_rollouts profile
        profile_dir prompts_per_eval rollout_bank_dir rollout_bank_max_bytes rollout_only
        sequence_packing_algo sequence_packing_max_sequences_per_bin skip_bos_token submission_granularity
        training_cuda_graphs use_sequence_packing verify_model_weights_swap} rmsnorm_weight_decay_mult seed
        seq_length sft sft_loss_log_mode sft_mock_dataset_config_json sft_tokenizer_prompt_format sgd_momentum
        skip_train skipped_train_samples special_tokens split start_eval_at_iter start_weight_decay
        step_batch_size_schedule step_lr_rescale_schedule step_lr_rescale_warmup_samples test_data_path
        tiktoken_num_special_tokens tiktoken_pattern tokenizer_{hf_no_include_special_tokens hf_no_use_fast
        model sentencepiece_ignore_extra_whitespaces sentencepiece_legacy type} train_{data_path full_dataset
        iters samples} use_checkpoint_args use_checkpoint_opt_param_scheduler
        use_tokenizer_model_from_checkpoint_args valid_data_path validation_set_names
        varlen_mock_dataset_config_json varlen_sbhd_validation vocab_file warmup weight_decay
        weight_decay_incr_style"""),
    *rows(EXECUTION, """
        _cpu_offloading_context account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
        accumulate_allreduce_grads_in_fp32 activation_func_fp8_input_store activation_offload_fraction
        add_position_embedding align_grad_reduce align_param_gather apply_rope_fusion
        attention_softmax_in_fp32 autocast_dtype barrier_with_L1_time batch_invariant_{backend collective
        peer_tp_size} batch_p2p_comm batch_p2p_sync batch_parallel_size bert_binary_head bf16
        bias_dropout_fusion bias_swiglu_fusion check_for_{large_grads nan_in_loss_and_grad spiky_loss}
        check_optimizer_step_success checkpoint_activations clone_scatter_output_in_embedding
        context_parallel_size coordinator_host cp_comm_type cpu_offloading cpu_offloading_{activations
        double_buffering num_layers retain_pinned_cpu_buffers weights} create_attention_mask_in_dataloader
        create_separate_param_all_gather_groups cross_entropy_{fusion_impl loss_fusion mxfp8_grad}
        cuda_graph_{impl modules pair_hybrid_layers retain_backward_graph scope scope_deprecated
        thd_max_packed_sequences use_single_mempool warmup_steps} data_parallel_{random_init sharding_strategy
        size} ddp_{average_in_collective bucket_size num_buckets pad_buckets_for_high_nccl_busbw
        param_name_patterns_for_fp32_local_accumulation reduce_scatter_with_fp32_accumulation}
        deallocate_pipeline_outputs decode_only_cuda_graphs decoder_first_pipeline_num_layers
        decoder_last_pipeline_num_layers defer_embedding_wgrad_compute delay_offload_until_cuda_graph
        delta_offload_bytes_across_pp_ranks deterministic_mode disable_{bf16_reduced_precision_matmul
        jit_fuser parameter_transpose_cache symmetric_registration} disagg_kv_transport_backend
        distribute_saved_activations distributed_backend dynamic_context_parallel embedding_init_method
        embedding_init_method_std empty_unused_memory_level enable_{autocast chunked_prefill cuda_graph
        experimental} ep_overlap_early_attn_memory_release exp_avg_dtype exp_avg_sq_dtype
        experimental_attention_variant_loss_scale_func expert_{data_parallel_sharding_strategy
        gtp_weight_remat_size model_parallel_size num_distributed_optimizer_instances
        outer_dp_sharding_strategy tensor_parallel_num_weight_shards tensor_parallel_size} external_cuda_graph
        external_gpu_device_mapping fake_process_group finalize_model_grads_func
        fine_grained_{activation_offloading offloading_buffer_size_gib offloading_max_inflight_offloads}
        first_last_layers_bf16 flash_attention_version fp16 fp16_lm_cross_entropy fp32_residual_connection fp4
        fp4_{param param_gather quantizer_factory recipe recipe_attrs} fp8 fp8_{amax_compute_algo
        amax_history_len interval margin output_proj param param_gather quantizer_factory recipe recipe_attrs
        wgrad} fsdp_db_use_persist_buf_on_alloc_fail fsdp_double_buffer fsdp_manual_registration
        fused_residual_rmsnorm fused_single_qkv_rope dirgeo_qkv_path dirgeo_zero_attention_output
        gpu_sniff_test_interval grad_reduce_in_bf16
        grad_scale_func grad_sync_func gradient_accumulation_fusion gradient_reduce_div_fusion
        gtp_expert_remat_nccl_ub gtp_remat_{nccl_ub num_sequence_shards opt_in_modules
        reduce_scatter_with_fp32_accumulation} gtp_weight_remat_size hetereogenous_dist_checkpoint
        hfsdp_param_gather_overlap hierarchical_context_parallel_sizes high_priority_a2a_comm_stream
        high_priority_stream_groups host img_h img_w
        inference_dynamic_batching_{allow_stale_multimodal_embeddings async_sched_mode block_size
        buffer_size_gb cuda_graph_mixed_prefill_count cuda_graph_sizing_distribution enable_prefix_caching
        logprobs_mode mamba_memory_ratio max_requests max_tokens media_cache_coordinator_policy
        media_cache_routing_weight num_cuda_graphs paused_buffer_size_gb prefix_cache_ttl_seconds
        prefix_caching_coordinator_policy prefix_caching_eviction_policy prefix_caching_mamba_gb
        prefix_caching_routing_alpha sampling_backend track_generated_token_events track_paused_request_events
        unified_memory_level vision_embedding_cache_max_bytes} inference_{batch_times_seqlen_threshold
        coordinator_port cuda_graph_all_prefills cuda_graph_max_tokens cuda_graph_scope
        disable_triton_nvls_kernels dynamic_batching flashinfer_mxfp8_token_capacity gc_mode
        grouped_gemm_backend logging_step_interval max_requests max_seq_length moe_disable_fused_quant_kernels
        moe_nvfp4_recipe moe_router_backend moe_token_dispatcher_type rng_tracker sampling_seed shards
        shortcut_moe_overlap text_gen_server_logging use_synchronous_zmq_collectives wandb_logging}
        init_method init_method_std init_method_xavier_uniform keep_fp8_transpose_cache keep_mtp_in_bf16
        kitchen_attention_backend kv_cache_management_mode layer_wise_param_layout lazy_mpu_init
        log_max_attention_logit logit_dtype main_grads_dtype main_params_dtype manual_{gc gc_eval gc_interval}
        mask_type masked_softmax_fusion max_seqlen_per_dp_cp_rank
        megatron_fsdp_{enable_fine_grained_param_gather grad_comm_dtype main_grads_dtype main_params_dtype
        max_pool_double_buffer padded_shards version} memory_efficient_layer_norm
        microbatch_group_size_per_vp_stage min_dynamic_context_parallel_size min_offloaded_tensor_size
        mla_down_proj_fusion mlp_chunks_for_prefill mlp_chunks_for_training mmap_bin_files model_parallel_size
        model_type moe_{combine_bwd_dtype deepep_num_sms dispatch_fwd_dtype enable_deepep
        enable_routing_replay ep_invariant_combine expert_rank_capacity_factor flex_dispatcher_backend
        flex_dispatcher_num_sms grad_scale_func grouped_gemm hybridep_num_blocks_permute
        hybridep_num_blocks_unpermute hybridep_num_sms hybridep_num_sms_preprocessing
        hybridep_pad_uneven_dispatch_inputs hybridep_routing_map_mode input_jitter_eps layer_recompute
        megakernel_backend megakernel_backend_config ncclep_zero_copy pad_experts_for_cuda_graph_inference
        paged_stash paged_stash_buffer_size_factor_cpu paged_stash_buffer_size_factor_cuda
        paged_stash_page_size permute_fusion permute_fusion_into_hybridep router_aux_loss_fusion router_dtype
        router_fusion router_padding_for_fp8 router_padding_for_quantization shared_expert_overlap
        shortcut_disable_mtp shortcut_parallel single_grouped_bias single_grouped_weight token_dispatcher_type
        training_matches_inference use_grouped_tensor virtual_expert_load_balance} mtp_{ce_loss_weight
        grad_scale_func hsm hybrid_override_pattern kd_logit_temperature kd_loss_scale kl_loss_weight
        layer_spec loss_early_backward loss_scaling_factor normalize_loss_by_main_tokens num_layers standalone
        use_repeated_layer} nccl_all_reduce_for_prefill nccl_communicator_config_path nccl_ub
        no_persist_layer_norm no_sync_func num_layers_{at_end_in_bf16 at_start_in_bf16 in_first_pipeline_stage
        in_last_pipeline_stage per_virtual_pipeline_stage} num_{dataset_builder_threads
        distributed_optimizer_instances microbatches_with_partial_activation_checkpoints speculative_tokens
        virtual_stages_per_pipeline_rank workers} offset_sampling_seed_by_dp_rank optimizer_offload_fraction
        outer_dp_sharding_strategy output_layer_init_method overlap_{cpu_optimizer_d2h_h2d outer_communication
        p2p_comm p2p_comm_warmup_flush param_gather param_gather_with_optimizer_step} pad_packed_seq_alignment
        parallel_output param_sync_func patch_dim perform_initialization persist_layer_norm persistent_workers
        pin_cpu_grads pin_cpu_params pin_memory pipeline_dtype pipeline_model_parallel_{comm_backend layout
        size} post_wrap_hooks pre_wrap_hooks qk_clip_alpha qk_clip_threshold quant_recipe
        recompute_{activations granularity method modules num_layers} refit_execution_batch_bytes refit_method
        rerun_mode residual_stream_recompute_num_layers reuse_grad_buf_for_mxfp8_param_ag rmsnorm_impl
        sample_rate scatter_embedding_sequence_parallel sequence_packing_scheduler sequence_parallel
        sharp_enabled_group skip_sync_grad_norm_across_mp spiky_loss_factor static_kv_memory_pointers
        stream_ckpt_dequant strict_fsdp_dtensor_load suggested_communication_unit_size symmetric_ar_type
        te_precision_config_file te_rng_tracker tensor_{model_parallel_size parallel_num_sequence_shards
        parallel_num_weight_shards} test_mode torch_fsdp2_reshard_after_forward tp_comm_{atomic_ag atomic_rs
        bootstrap_backend bulk_dgrad bulk_wgrad overlap overlap_ag overlap_cfg overlap_disable_fc1
        overlap_disable_qkv overlap_rs overlap_rs_dgrad split_ag split_rs} tp_only_amax_red
        train_sync_interval transformer_impl transformer_pipeline_model_parallel_size
        triton_autotune_{block_sizes chaos config_invariant enumerate_autotuners mode modules on_miss
        record_path table_path verify_every verify_strict} trust_remote_code use_{arbitrary_attention_mask
        cpu_initialization custom_fsdp fused_mhc fused_weighted_squared_relu gigatoken gloo_process_groups
        grouped_gemm_for_dense_mlp grouped_gemm_for_shared_expert inference_optimized_layers kitchen
        legacy_static_engine mamba_mem_eff_path mp_args_from_checkpoint_args precision_aware_optimizer
        ring_exchange_p2p rotary_position_embeddings sharp te_rng_tracker torch_optimizer_for_cpu_offload
        tp_pp_dp_mapping varlen_dataset} variable_seq_lengths virtual_pipeline_model_parallel_size
        vision_pretraining vision_pretraining_type wgrad_deferral_limit world_size"""),
)
# fmt: on
SETTINGS = {row.name: row for row in ROWS}
