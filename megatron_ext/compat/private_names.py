"""List the private names of other libraries that dirgeo relies on. Check them when a library is upgraded.

A test fails if the source uses a private name that is not here, or if a listed name no longer exists.
`mcore/te/exclude_self.py` shows what dirgeo needs from Transformer Engine's attention.
`training/zero/shares.py` shows which of DeepSpeed's buffers it needs.
"""

# The module or class -> its private attributes.
PRIVATE_NAMES = {
    "argparse": "_ArgumentGroup",
    "megatron.core.distributed.data_parallel_base": "_BaseDataParallel",
    "megatron.core.models.common.embeddings:RotaryEmbedding": "_get_cached_emb _get_emb_and_scale",
    "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding": (
        "_yarn_get_concentration_factor_from_config"
    ),
    "megatron.core.optimizer": "_get_param_groups",
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer": "_common_group_step",
    "megatron.core.optimizer.optimizer:MegatronOptimizer": "_filter_and_reorder_param_groups",
    "megatron.core.ssm.gated_delta_net.common": "_TorchL2Norm",
    "megatron.core.tensor_parallel.random": "_set_cuda_rng_state",
    "megatron.core.transformer.attention:Attention": "_get_core_attention_extra_kwargs",
    "megatron.core.transformer.multi_latent_attention:MLASelfAttention": (
        "_qkv_down_projection _resolve_qk_norm_config"
    ),
    "megatron.core.transformer.transformer_block": "_get_block_submodules",
    "megatron.training.checkpointing": (
        "_LOADED_ITERATION _async_delete_checkpoint_impl _load_base_checkpoint"
    ),
    "megatron.training.global_vars": "_GLOBAL_ARGS",
    "megatron.training.models.dist_utils": "_ddp_wrap",
    "megatron.training.models.gpt": "_te_or_local_layer_spec",
    "os": "_exit",
    "torch": "_C _assert_async _foreach_mul_",
    "torch._C": "_current_graph_task_id",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch.storage": "_StorageBase _load_from_bytes",
    "torch:ops.aten": " ".join(
        f"_scaled_dot_product_{kernel}{direction}"
        for kernel in ("cudnn_attention", "efficient_attention", "flash_attention", "flash_attention_for_cpu")
        for direction in ("", "_backward")
    ),
    "transformers.conversion_mapping": "_MODEL_TO_CONVERSION_PATTERN",
    "transformers:PreTrainedConfig": "_attn_implementation _experts_implementation",
    "transformers:PreTrainedModel": "_can_set_experts_implementation _supports_flash_attn",
    "transformers:PreTrainedTokenizerFast": "_encode_plus",
    "lm_eval.models.huggingface:HFLM": "_loglikelihood_tokens",
}
# These exist only on an object, or are keywords, so only the tests that use them notice a change.
PRIVATE_ON_OBJECTS = {
    "argparse": "_negative_number_matcher _option_string_actions",
    "torch": "_base _saved_dim0 _saved_dim1",
    "transformers": "_name_or_path _original_attn_impl _raise_exceptions_for_missing_entries",
}
