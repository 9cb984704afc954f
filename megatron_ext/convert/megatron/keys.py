"""Find the keys under which a torch_dist checkpoint stores a weight, whatever its parallel layout."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ...families.common.architecture import Architecture
from ...families.common.attention import CORE
from ...families.common.weights import Weight


class Place(NamedTuple):
    key: str
    position: tuple[int, ...] = ()
    """The index on the leading axes, along which layers and then experts are stacked."""
    stack: tuple[int, ...] = ()
    """The sizes of those axes."""


def possible_places(model: Architecture, weight: Weight) -> Iterator[Place]:
    """Every place at which some backend or release of Megatron saves the weight."""
    for stack_layers in (True, False):
        for variant in (True, False):
            yield _place(model, weight, stack_layers, stack_experts=variant, fused=variant)


def places_in_pattern(model: Architecture, weight: Weight) -> Iterator[Place]:
    """Like `possible_places`, for a `HybridModel`, in which a layer's mixer and its MLP are two layers."""
    if weight.layer is None:
        yield Place(f"{weight.module.name}.{weight.kind}".replace("final_layernorm", "final_norm"))
        return
    weight = replace(weight, layer=2 * weight.layer + ("mlp" in weight.module.name))
    for stack_experts, fused in product((True, False), repeat=2):
        yield _place(model, weight, False, stack_experts, fused)


def place_to_write(model: Architecture, weight: Weight) -> Place:
    """The place from which both backends load the weight.

    The norm in front of experts has no linear layer to be fused into, so Transformer Engine looks for it only
    under the norm's own name. The local backend tries both names.
    """
    mixed = model.delta_net_layers or 0 < len(model.moe_layers) < model.num_layers
    return _place(model, weight, stack_layers=not mixed, stack_experts=True, fused=is_fused(model, weight))


def in_sections(place: Place, weight: Weight) -> dict[Place, int]:
    """Return the places of the runs of rows in which Megatron saves the weight, with their lengths."""
    sections = {place._replace(key=f"{place.key}.{name}"): rows for name, rows in weight.module.sections}
    return sections or {place: weight.shape[0]}


def is_fused(model: Architecture, weight: Weight) -> bool:
    before_experts = weight.module.name == "pre_mlp_layernorm" and weight.layer in model.moe_layers
    return bool(weight.module.fused_as) and not before_experts


def extra_state_key(model: Architecture, weight: Weight) -> str | None:
    """The entry that Transformer Engine's module asks for beside this weight, even when it keeps no state."""
    has_entry = weight.is_norm or ".linear_" in weight.module.name or weight.module.name.endswith("_proj")
    if weight.module.name != CORE and (weight.kind != "weight" or not has_entry or is_fused(model, weight)):
        return None
    key, position, stack = place_to_write(model, weight)
    shard = "_".join(".".join(map(str, numbers)) for numbers in (position or (0,), stack or (1,)))
    return f"{key.removesuffix(weight.kind)}_extra_state/shard_{shard}"


def _place(
    model: Architecture, weight: Weight, stack_layers: bool, stack_experts: bool, fused: bool
) -> Place:
    name, expert = f"{weight.module.name}.", weight.module.expert
    if weight.layer is None:
        return Place(name + weight.kind)
    axes = [(weight.layer, model.num_layers)] if stack_layers else []
    if fused:
        name = weight.module.fused_as or name
    if expert is not None and model.num_experts:
        name = name.replace("experts.", "experts.experts." + ("" if stack_experts else f"{expert}."))
        axes += [(expert, model.num_experts)] if stack_experts else []
    layer = "" if stack_layers else f"{weight.layer}."
    return Place(f"decoder.layers.{layer}{name}{weight.kind}", *zip(*axes, strict=True))
