"""Make any causal model of transformers tiny, and edit it densely with no knowledge of its family."""

import copy
import sys
from contextlib import ExitStack, contextmanager

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import eager_mask

from megatron_ext.geometry import reference

LAYERS, VOCABULARY = 4, 128
SIZES = {
    32: """hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim hidden_size_global adapter_in_dim adapter_out_dim
        adapter_input_size lru_width attention_hidden_size input_embedding_size output_embedding_size""",
    16: """intermediate_size ffn_dim ffn_hidden_size d_ff dff d_inner n_inner dim_ff decoder_ffn_dim
        encoder_ffn_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp
        expert_ffn_hidden_size moe_shared_expert_intermediate_size dense_intermediate_size q_lora_rank
        kv_lora_rank o_lora_rank mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size
        index_head_dim mamba_d_head mamba_head_dim""",
    8: """head_dim kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim dim_head d_head global_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input laurel_rank
        swa_head_dim swa_v_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads
        linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads index_n_heads rotary_dim
        zero_expert_num swa_num_attention_heads num_hidden_layers n_layer n_layers num_layers decoder_layers
        encoder_layers depth""",
    2: """num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k swa_num_key_value_heads
        n_group num_expert_group n_groups mamba_n_groups num_kv_shared_layers""",
    1: "topk_group first_k_dense_replace",
    5: "sliding_window attention_chunk_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
# Here 1 still chooses some and not others: a group of two, or a layer of four.
_CHOSEN = (*SIZES[1].split(), "attn_layer_offset")
# What the sizes above leave inconsistent, or leave without any attention.
_MIXED = ["conv", "full_attention"] * 2
_MAMBA = {"mamba_d_head": 16, "mamba_n_heads": 4}
_DOTS = {
    "shared_experts_intermediate_size": 16,
    "head_dim": 16,
    "swa_head_dim": 16,
    "swa_num_key_value_heads": 4,
}
_DOTS |= {f"swa_{name}": SMALL[name] for name in ("num_attention_heads", "q_lora_rank", "kv_lora_rank")}
_DOTS |= {"swa_qk_nope_head_dim": 8, "swa_v_head_dim": 8, "swa_kv_lora_rank": 8}
_INDEXER = {f"indexer_{name}": 2 for name in ("n_heads", "compress_ratio")}
_INDEXER |= {"indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4}
_SHARED = {
    "layers_block_type": ["mamba", "hybrid"] * 2,
    "attention_hidden_size": 64,
    "attention_head_dim": 16,
}
# Published models have these features, and the configs' defaults do not.
_GEMMA4 = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
CHANGES = {
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _GEMMA4),
    **{name: {"text_config": _GEMMA4} for name in ("gemma4", "gemma4_unified")},
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dots3_note": {"text_config": _DOTS},
    "dots3_note_text": _DOTS,
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED,
    "zamba2": _SHARED,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    "got_ocr2": {"tie_word_embeddings": True, "text_config": {"tie_word_embeddings": True}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": _MIXED},
    "lfm2_moe": {"layer_types": _MIXED},
    "mamba2": {"head_dim": 16},
    "reformer": {"axial_pos_embds_dim": [16, 16]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    stated, changes = config.to_dict(), {}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in stated.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = {"model_type": part.model_type, **_shrunk(part)}
        elif (name in SMALL and type(value) is int and value > 0) or (
            name in SMALL
            and value is None
            and name.endswith(("head_dim", "experts", "per_tok", "key_value_heads"))
        ):
            changes[name] = SMALL[name]
        elif name.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1
        elif isinstance(value, list) and len(value) == depth:  # one entry for each layer: keep every kind
            kinds = [x for index, x in enumerate(value) if x not in value[:index]][:LAYERS]
            kept = [kinds[0]] * (LAYERS - len(kinds)) + kinds
            if stated.get("num_kv_shared_layers"):  # a layer shares with an earlier one of its kind
                kept = (kinds * LAYERS)[:LAYERS]
            changes[name] = [SMALL[name]] * LAYERS if name in SMALL else kept
    if stated.get("kv_lora_rank"):
        changes["num_key_value_heads"] = 4
    if "is_decoder" in stated:
        changes["is_decoder"] = True
    return changes


def tiny_config(model_type):
    family = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(family())
    for name, value in CHANGES.get(model_type, {}).items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return family(**copy.deepcopy(settings))


def lost_features(stock, tiny):
    """List what the default config has and the tiny one lacks: a setting, a kind of layer, or a plural."""
    lost = []
    for name, value in stock.items():
        small = tiny.get(name)
        if isinstance(value, dict) and "model_type" in value:
            lost += lost_features(value, small) if name != "vision_config" else []  # no tower is edited
        elif name in ("layer_types", "layers_block_type", "mlp_layer_types") and value:
            lost += sorted(set(value) - set(small))
        elif (value and not small) or (type(value) is int and value > 1 == small and name not in _CHOSEN):
            lost.append(name)
    return lost


def tiny_decoder(model_type):
    """In eval mode, on the model's own eager attention, with weights at which every edit shows."""
    config = tiny_config(model_type)
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        assert build(copy.deepcopy(config)).num_parameters() < 3e7, "not tiny"
    torch.manual_seed(0)
    model = build(config, attn_implementation="eager", dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=0.12)
        else:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@contextmanager
def dense_edit(model, edit):
    """Compute `edit` from its definition, for whole sequences. It knows no module's name.

    The weights come from the model's own eager attention. A residual edit is made at the additions,
    so it must name both sites.
    """
    text = model.config.get_text_config()
    with ExitStack() as undo:
        for module in model.modules():
            module.dense_edit = edit
            undo.callback(delattr, module, "dense_edit")
        undo.callback(setattr, text, "_attn_implementation", text._attn_implementation)
        text._attn_implementation = "dense_any"
        if "residual-mlp" in edit.sites:
            assert "residual-attn" in edit.sites
            lists = [x for x in model.modules() if isinstance(x, torch.nn.ModuleList) and len(x) == LAYERS]
            for layer in (layer for found in lists for layer in found if any(map(_attends, found))):
                undo.callback(delattr, layer, "forward")
                layer.forward = _Additions(layer, edit)
        yield


def _attends(layer):
    return any(hasattr(x, "is_causal") or hasattr(x, "attention_dropout") for x in layer.modules())


class _Additions(TorchFunctionMode):
    """Runs a layer, and edits whatever is added to its stream."""

    def __init__(self, layer, edit):
        super().__init__()
        self.layer, self.forward, self.scales = layer, layer.forward, (edit.parallel_scale, edit.perp_scale)

    def __call__(self, *args, **kwargs):
        first = args[0] if args else kwargs["hidden_states"]
        self.streams, read = [first], []
        with ExitStack() as undo:
            for module in self.layer.children():
                undo.enter_context(module.register_forward_pre_hook(lambda _, given: read.extend(given)))
            with self:
                output = self.forward(*args, **kwargs)
        if len(self.streams) == 3 and any(x is self.streams[1] for x in read):
            return output
        # No module read the stream after the first addition, so both updates are split against the input.
        output = self.forward(*args, **kwargs)
        stream, *rest = output if isinstance(output, tuple) else (output,)
        stream = first + reference.edit(stream - first, first, *self.scales)
        return (stream, *rest) if isinstance(output, tuple) else stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        stream = self.streams[-1]
        if function.__name__ not in ("add", "__add__") or not any(x is stream for x in args):
            return function(*args, **(kwargs or {}))
        update = args[1] if args[0] is stream else args[0]
        is_as_in_megatron = type(self.layer).__name__.startswith(("Qwen3Next", "Qwen3_5"))
        if _attends(self.layer) or is_as_in_megatron or len(self.streams) > 1:
            update = reference.edit(update, stream, *self.scales)
        self.streams.append(stream + update)
        return self.streams[-1]


def _dense_attention(module, query, key, value, attention_mask, **kwargs):
    eager, edit = sys.modules[type(module).__module__].eager_attention_forward, module.dense_edit
    if edit.value_site == "drop-diagonal":
        alone = (attention_mask == 0).sum(-1, keepdim=True) <= 1
        hidden = torch.eye(query.size(2), dtype=torch.bool) & ~alone
        attention_mask = attention_mask.masked_fill(hidden, -torch.inf)
    output, weights = eager(module, query, key, value, attention_mask, **kwargs)
    # Padding sees nothing, and a recurrent layer may read its output. Fused attention gives zeros there.
    sees = (attention_mask == 0).any(-1).mT.unsqueeze(-1)
    if edit.value_site:
        output = output * sees
    if edit.value_site not in ("value-full", "value-exclude-self"):
        return output, weights
    own = value.repeat_interleave(query.size(1) // value.size(1), 1).transpose(1, 2)
    # With one-hot values the output is the map itself. Some families return their weights without the sink.
    one_hot = torch.eye(value.size(2)).expand(*value.shape[:2], -1, -1)
    true_weights = eager(module, query, key, one_hot, attention_mask, **kwargs)[0] * sees
    kept = torch.einsum("btht,bthd->bthd", true_weights, own) * (edit.value_site != "value-full")
    first = 2 if edit.scope == "joint" else 3
    edited = reference.edit(
        (output - kept).flatten(first), own.flatten(first), edit.parallel_scale, edit.perp_scale
    )
    return (kept + edited.view(kept.shape)).contiguous(), weights


transformers.AttentionInterface.register("dense_any", _dense_attention)
transformers.AttentionMaskInterface.register("dense_any", eager_mask)
