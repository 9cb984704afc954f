"""Read a checkpoint of Megatron-Bridge, which saves its config and none of Megatron's arguments."""

from collections.abc import Mapping
from typing import Any

from ...matching.saved_settings import ARGUMENT_OF, target_of

# With these classes, the config fully describes the model. A family's own class can add anything.
_PLAIN_CLASSES = {
    *("GPTModelBuilder", "GPTModelProvider", "MLAModelProvider"),
    *("HybridModelBuilder", "BridgeHybridModelBuilder", "HybridModelProvider"),
}
_PLAIN_SPECS = {
    *(
        "default_layer_spec",
        "transformer_engine_layer_spec",
        "local_layer_spec",
        "get_gpt_decoder_block_spec",
    ),
    *("get_default_hybrid_stack_spec", "transformer_engine_hybrid_stack_spec"),
}
_NOT_OF_THE_FUNCTION = (
    "hf_model_id",
    "hf_model_revision",
    "dense_grouped_gemm",
    "mtp_enabled",
    "mamba_chunk_size",
)
_ACTIVATIONS = {
    "gelu": "torch._C._nn.gelu",
    "silu": "torch.nn.functional.silu",
    "relu2": "megatron.core.activations.squared_relu",
    "squared_relu": "megatron.core.activations.squared_relu",
    "quick_gelu": "megatron.core.fusions.fused_bias_geglu.quick_gelu",
}
_OF_THE_TOKENIZER = (
    *("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "special_tokens", "chat_template"),
    *("null_tokenizer_eod_id", "tokenizer_hf_no_include_special_tokens", "vocab_size"),
)


def is_from_bridge(run_config: Mapping[str, Any] | None) -> bool:
    return str((run_config or {}).get("_target_")).startswith("megatron.bridge.")


def in_megatrons_terms(run_config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments and the model config that Megatron's own loop would have saved."""
    model = run_config["model"]
    fields = {**model, **(model.get("transformer") or {})}  # a provider has them all in one
    builder = model.get("_builder_") or model["_target_"]
    specs = fields.get("transformer_layer_spec"), fields.pop("hybrid_stack_spec", None)
    for name in ("transformer", "_target_", *_NOT_OF_THE_FUNCTION):
        fields.pop(name, None)
    activation = target_of(fields["activation_func"])
    fields |= {
        "_builder_": None if _is_among(builder, _PLAIN_CLASSES) else builder,
        "transformer_layer_spec": next((x for x in specs if x and not _is_among(x, _PLAIN_SPECS)), None),
        "activation_func": {"_target_": _ACTIVATIONS.get(activation, activation)},
    }
    if fields["position_embedding_type"] == "yarn":  # Bridge has these three under names of its own
        for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim"):
            fields[name] = fields.pop(f"yarn_{name}", None)

    arguments = {ARGUMENT_OF.get(name, name): value for name, value in fields.items()}
    is_gated, function = fields["gated_linear_unit"], fields["activation_func"]["_target_"]
    tokenizer = run_config.get("tokenizer") or {}
    arguments |= {
        "group_query_attention": not fields.get("multi_latent_attention"),
        "untie_embeddings_and_output_weights": not fields["share_embeddings_and_output_weights"],
        "swiglu": is_gated and function == _ACTIVATIONS["silu"],
        "quick_geglu": is_gated and function == _ACTIVATIONS["quick_gelu"],
        "bias_gelu_fusion": fields["bias_activation_fusion"],
        "seq_length": fields["seq_length"],
        **{name: tokenizer.get(name) for name in _OF_THE_TOKENIZER},
    }
    return arguments, fields


def _is_among(target: Any, names: set[str]) -> bool:
    path = str(target_of(target))
    return path.startswith("megatron.") and path.rpartition(".")[2] in names
