"""Find which layers of a model have softmax attention, from its arguments or its `TransformerConfig`.

Megatron has two kinds of hybrid. In a GPT, `--linear-attention-freq` replaces the attention of some layers by
a gated delta net. In a `HybridModel`, each symbol of `--hybrid-layer-pattern` is one mixer or one MLP.
"""

from collections.abc import Mapping
from typing import Any

from ..geometry.edit import RESIDUAL_MLP, VALUE_SITES, Edit

FIRST_DELTA_NET = ("gdn", "gated_delta_net")  # two names for the variant that transformers also has
DELTA_NET_VARIANTS = (*FIRST_DELTA_NET, "gdn2")
MAMBA, DELTA_NET, KIMI_DELTA, ATTENTION, LATENT, MLP, EXPERTS = "MGK*+-E"
RECURRENT = MAMBA + DELTA_NET + KIMI_DELTA


def delta_net_layers(settings: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the layers of a GPT that have a delta net in place of attention."""
    is_gpt = not (settings.get("is_hybrid_model") or layer_pattern(settings))
    if not (is_gpt and settings.get("experimental_attention_variant") in DELTA_NET_VARIANTS):
        return ()
    pattern, layers = settings.get("linear_attention_freq") or (), range(settings.get("num_layers") or 0)
    if isinstance(pattern, int):
        return tuple(layer for layer in layers if (layer + 1) % pattern)
    return tuple(layer for layer, is_delta_net in enumerate(pattern) if is_delta_net)


def layer_pattern(arguments: Mapping[str, Any]) -> str:
    """Return a `HybridModel`'s pattern under either of its flags, and nothing for a GPT."""
    return arguments.get("hybrid_layer_pattern") or arguments.get("hybrid_override_pattern") or ""


def decoder_symbols(arguments: Mapping[str, Any]) -> str:
    """Return one symbol for each layer, without the bounds of pipeline stages and the prediction layers."""
    return layer_pattern(arguments).partition("/")[0].replace("|", "")


def predicts_further(arguments: Mapping[str, Any]) -> bool:
    """Tell whether the model has layers for multi-token prediction."""
    return bool(arguments.get("mtp_num_layers")) or "/" in layer_pattern(arguments)


def has_delta_net(arguments: Mapping[str, Any]) -> bool:
    return DELTA_NET in layer_pattern(arguments) or bool(delta_net_layers(arguments))


def has_recurrent_layers(arguments: Mapping[str, Any]) -> bool:
    return has_delta_net(arguments) or any(symbol in RECURRENT for symbol in layer_pattern(arguments))


def layers_of_sites(arguments: Mapping[str, Any], edit: Edit) -> dict[str, list[int]]:
    """Return the layers of a hybrid in which each site acts, and nothing for any other model."""
    symbols, delta_nets = decoder_symbols(arguments), delta_net_layers(arguments)
    if edit.is_none or not (symbols or delta_nets):
        return {}

    def acts(site: str, layer: int) -> bool:
        if not symbols:
            return site not in VALUE_SITES or layer not in delta_nets
        return symbols[layer] not in RECURRENT and (symbols[layer] in MLP + EXPERTS) == (site == RESIDUAL_MLP)

    chosen = edit.layer_indices(arguments["num_layers"])
    return {site: [layer for layer in chosen if acts(site, layer)] for site in edit.sites}


def has_other_attention(settings: Any) -> bool:
    """Return whether a variant replaces softmax attention itself. A delta net replaces only some layers."""
    return settings.experimental_attention_variant not in (None, *DELTA_NET_VARIANTS)
