"""Treat a `HybridModel` as a GPT with half as many layers, if its mixers and MLPs alternate."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP, Edit
from ..geometry.selection import ALL
from ..settings.hybrids import ATTENTION, DELTA_NET, EXPERTS, MLP, decoder_symbols
from .obstacles import NotExportableError

# Only these have layers for the local backend, on which an export is verified.
_PAIRS = re.compile(f"([{ATTENTION}{DELTA_NET}][{MLP}{EXPERTS}])+")
_BUILDERS = ("HybridModelBuilder", "EditedHybridBuilder")


def as_gpt(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the equivalent GPT. The settings of a GPT are returned unchanged."""
    if not (symbols := decoder_symbols(settings)):
        return dict(settings)
    if not _PAIRS.fullmatch(symbols):
        obstacle = (
            f"the layers of --hybrid-layer-pattern must alternate between a mixer "
            f"({ATTENTION} or {DELTA_NET}) and an MLP ({MLP} or {EXPERTS})"
        )
        raise NotExportableError(
            f"dirgeo cannot export a model with the pattern {symbols}: {obstacle}.", obstacle
        )
    mixers, mlps = symbols[::2], symbols[1::2]
    gpt = {
        **settings,
        **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model")),
        "num_layers": len(mixers),
        "experimental_attention_variant": settings.get("experimental_attention_variant") or "gdn",
        "linear_attention_freq": [mixer == DELTA_NET for mixer in mixers],
        "moe_layer_freq": [mlp == EXPERTS for mlp in mlps],
    }
    if str(settings.get("_builder_")).rpartition(".")[2] in _BUILDERS:
        gpt["_builder_"] = None
    for name, marks_each_nth in (("no_rope_freq", True), ("window_attn_skip_freq", False)):
        if isinstance(marks := settings.get(name), int):
            marks = [((layer + 1) % marks == 0) == marks_each_nth for layer in range(len(symbols))]
        gpt[name] = marks and marks[::2]
    return gpt


def edit_of_gpt(edit: Edit, arguments: Mapping[str, Any]) -> Edit:
    """Return the edit that acts in the same places of the equivalent GPT."""
    if edit.is_none or not (symbols := decoder_symbols(arguments)):
        return edit
    chosen, everywhere = edit.layer_indices(len(symbols)), set(range(len(symbols) // 2))
    attending = {layer for layer in everywhere if symbols[2 * layer] == ATTENTION}
    at_attention = {layer for layer in attending if 2 * layer in chosen}
    at_mlp = {layer for layer in everywhere if 2 * layer + 1 in chosen}
    for layers in (everywhere, at_mlp, at_attention):
        fits = {RESIDUAL_MLP: layers == at_mlp, RESIDUAL_ATTN: layers == at_attention}
        if all(fits.get(site, layers & attending == at_attention) for site in edit.sites):
            return replace(edit, layers=ALL if layers == everywhere else ",".join(map(str, sorted(layers))))
    obstacle = (
        f"an export treats a mixer and the MLP after it as one layer, but here {RESIDUAL_MLP} and the other "
        f"sites act in different pairs. Drop {RESIDUAL_MLP}, or list in --dirgeo-layers only complete pairs "
        f"that begin with {ATTENTION}"
    )
    raise NotExportableError(
        f"dirgeo cannot export the edit {edit}: {obstacle}. Both remedies change the model. So first "
        "continue training from this checkpoint, with the new edit and --dirgeo-change-edit. Then export "
        "the result.",
        obstacle,
    )
