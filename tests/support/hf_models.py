"""Tiny random models of every family that can be edited, and a dense reference for their edits."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.masking_utils import eager_mask

import megatron_ext.hf  # noqa: F401  (it registers the family of last resort)
from megatron_ext.geometry import reference

VOCABULARY, WINDOW = 257, 5

_SHAPE = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 6, "intermediate_size": 16}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 8}
_MIXED = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
_SIGMOID |= {"moe_intermediate_size": 8, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
_LATENT = {"num_key_value_heads": 6, "q_lora_rank": 12, "kv_lora_rank": 8, "v_head_dim": 6}
_LATENT |= {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
_UNUSUAL = {"attention_output_gate": True, "attention_sinks": True, "qk_l2_norm": True, "softmax_scale": 0.5}
_UNUSUAL |= {"learned_positions": True, "embedding_multiplier": 1.5, "logit_scale": 0.75}
_UNUSUAL |= {"glu_linear_offset": 0.5, "num_moe_experts": 4, "moe_layers": [1], "num_experts_per_tok": 2}
_UNUSUAL |= {"moe_intermediate_size": 8, "moe_router_score_function": "sqrtsoftplus"}
DELTA_NETS = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
DELTA_NETS |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6, "linear_conv_kernel_dim": 3}
DELTA_NETS |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 = {**_GROUPED, **DELTA_NETS, "partial_rotary_factor": 0.5}
_QWEN3_NEXT = {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 12}
CONFIGS = {
    "gpt2": {"n_embd": 24, "n_layer": 3, "n_head": 6, "scale_attn_by_inverse_layer_idx": True, **_NO_DROPOUT},
    "gpt_neox": {**_SHAPE, "rotary_pct": 0.5},
    "llama": {**_GROUPED, "attention_bias": True, "mlp_bias": True},
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "qwen2": {**_GROUPED, **_MIXED, "use_sliding_window": True},
    "qwen3": _GROUPED,
    "qwen3_moe": {**_GROUPED, **_EXPERTS},
    # Full removal leaves the first token only rounding error, which the next norm multiplies by eps^-1/2.
    "gemma3_text": {**_GROUPED, **_MIXED, "query_pre_attn_scalar": 50, "rms_norm_eps": 0.1},
    "arcee": {**_GROUPED, "attention_bias": True, "mlp_bias": True},
    "nemotron": {**_GROUPED, "partial_rotary_factor": 0.5},
    "smollm3": {**_GROUPED, **_MIXED, "use_sliding_window": True, "no_rope_layers": [1, 0, 1]},
    "mixtral": {**_GROUPED, "num_local_experts": 4, "sliding_window": WINDOW},
    "qwen2_moe": {**_GROUPED, **_EXPERTS, "shared_expert_intermediate_size": 12, "mlp_only_layers": [1]},
    "glm4_moe": {**_GROUPED, **_SIGMOID, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": {**_SHAPE, **_SIGMOID, **_LATENT},
    "deepseek_v2": {**_SHAPE, **_SIGMOID, **_LATENT, "topk_group": 3, "topk_method": "group_limited_greedy"},
    "gpt_oss": {**_GROUPED, **_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0},
    "megatron_gpt": {**_GROUPED, **_MIXED, **_UNUSUAL},
    "olmo2": {**_GROUPED, "rms_norm_eps": 0.1},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "qwen3_next": {**_QWEN3_NEXT, "mlp_only_layers": [1]},
}
HYBRIDS = [family for family, config in CONFIGS.items() if "linear_key_head_dim" in config]
WITHOUT_HYBRIDS = [family for family in (*CONFIGS, "gemma3") if family not in HYBRIDS]
_VISION = {**_SHAPE, "num_hidden_layers": 1, "image_size": 8, "patch_size": 2}


def tiny_model(family, seed=0, **changes):
    """In eval mode, with biases and norm weights that are far from their defaults."""
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
    if family == "gemma3":
        text = CONFIGS["gemma3_text"] | tokens
        settings = {"text_config": text, "vision_config": _VISION, "mm_tokens_per_image": 4}
        settings["image_token_index"] = 255
    else:
        settings = CONFIGS[family] | tokens
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_shifted = family in HYBRIDS and "linear_attn" not in name  # such a norm adds 1 to its weight
        centre = float(parameter.dim() == 1 and name.endswith("weight") and not is_shifted)
        parameter.data = centre + 0.25 * torch.randn(parameter.shape, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = 0.1 * torch.randn(buffer.shape, generator=generator)
    return model


def tokens(length=12, batch=2, seed=0):
    return torch.randint(250, (batch, length), generator=torch.Generator().manual_seed(seed))


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def save_tiny_model(folder, family="llama", **options):
    model = tiny_model(family, **options)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def densely_edited(model, edit):
    """A copy of `model` that computes the edit from its definition, for whole sequences only.

    It shares nothing with `megatron_ext.hf`: it forms the attention matrix and rewrites each layer's forward.
    """
    model = copy.deepcopy(model)
    model.config.get_text_config()._attn_implementation = "dense_reference"
    decoder = getattr(model.base_model, "language_model", model.base_model)
    layers = decoder.h if hasattr(decoder, "h") else decoder.layers
    for index in edit.layer_indices(len(layers)):
        _rewrite(layers[index], edit, model.config)
    return model


def _rewrite(layer, edit, config):
    if config.model_type == "gpt2":
        attention, norms = layer.attn, (layer.ln_1, layer.ln_2)
    else:
        attention = next(
            getattr(layer, x) for x in ("attention", "linear_attn", "self_attn") if hasattr(layer, x)
        )
        norms = getattr(layer, "input_layernorm", torch.clone), layer.post_attention_layernorm
    after = torch.clone, torch.clone
    if hasattr(layer, "post_feedforward_layernorm"):  # a norm ends each sub-layer, and one may begin it too
        after = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        norms = norms[0], getattr(layer, "pre_feedforward_layernorm", torch.clone)
    attention.reference_edit = edit

    def scaled(site, update, stream):
        if site not in edit.sites:
            return update
        return reference.edit(update, stream, edit.parallel_scale, edit.perp_scale)

    def forward(stream, *args, **kwargs):
        if config.model_type == "gpt2":
            kwargs = {"attention_mask": args[1]}
        first = attention(norms[0](stream), **kwargs)
        first = scaled("residual-attn", after[0](first[0] if isinstance(first, tuple) else first), stream)
        middle = stream if getattr(config, "use_parallel_residual", False) else stream + first
        second = layer.mlp(norms[1](middle))
        second = second[0] if isinstance(second, tuple) else second
        return stream + first + scaled("residual-mlp", after[1](second), middle)

    layer.forward = forward


def _dense_attention(
    module, query, key, value, mask, scaling, dropout=0.0, softcap=None, s_aux=None, **kwargs
):
    edit, heads = getattr(module, "reference_edit", None), query.size(1)
    key, value = (x.repeat_interleave(heads // x.size(1), 1) for x in (key, value))
    logits = scaling * query @ key.mT
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) + mask
    site, chosen = (edit.value_site, list(edit.head_indices(heads))) if edit else (None, [])
    if site == "drop-diagonal":
        alone = (mask == 0).sum(-1, keepdim=True) <= 1
        hidden = torch.eye(mask.size(-1), dtype=torch.bool) & ~alone
        logits[:, chosen] = logits[:, chosen].masked_fill(hidden, float("-inf"))
    weights = logits.softmax(-1)
    if s_aux is not None:
        weights = weights * (logits.logsumexp(-1) - s_aux[:, None]).sigmoid()[..., None]
    weights = torch.nn.functional.dropout(weights, dropout)
    output, value = (weights @ value).transpose(1, 2).clone(), value.transpose(1, 2)
    if site in ("value-full", "value-exclude-self"):
        kept = torch.einsum("bhtt,bthd->bthd", weights, value)[:, :, chosen] * (site != "value-full")
        first = 2 if edit.scope == "joint" else 3
        update, own = (output[:, :, chosen] - kept).flatten(first), value[:, :, chosen].flatten(first)
        edited = reference.edit(update, own, edit.parallel_scale, edit.perp_scale)
        output[:, :, chosen] = kept + edited.view(kept.shape)
    return output, weights


transformers.AttentionInterface.register("dense_reference", _dense_attention)
transformers.AttentionMaskInterface.register("dense_reference", eager_mask)
