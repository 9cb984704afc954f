"""Put an `Edit` into the stack spec of a `HybridModel`, where a layer is attention or an MLP, not both."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from megatron.core.transformer.spec_utils import ModuleSpec, get_module

from ..errors import DirgeoError
from ..geometry.edit import Edit
from .borrowed_weights import await_borrowed_weights
from .mixins import mixed
from .record import record_edit

# Their mixers keep a state in place of attention weights, so the method says nothing about them.
RECURRENT = ("mamba_layer", "gdn_layer", "gdn2_layer", "kda_layer")


def is_recurrent(mixer: object) -> bool:
    """Whether a layer's mixer, or its spec, is recurrent. Megatron keeps such mixers in one package."""
    kind = get_module(mixer) if isinstance(mixer, ModuleSpec) else mixer
    bases = (kind if isinstance(kind, type) else type(kind)).__mro__
    return any(base.__module__.startswith("megatron.core.ssm.") for base in bases)


def is_stack(spec: object) -> bool:
    """Whether `spec` is a hybrid stack. This checks the slots, since `HybridStack` was once `MambaStack`."""
    return isinstance(spec, ModuleSpec) and hasattr(spec.submodules, "attention_layer")


def edited_stack(spec: Any, edit: Edit, edited: Callable[[ModuleSpec], ModuleSpec]) -> Any:
    slots = (slot.name for slot in fields(spec.submodules) if slot.name.endswith("_layer"))
    layers = {name: getattr(spec.submodules, name) for name in slots if name not in RECURRENT}
    layers = {name: edited(layer) for name, layer in layers.items() if isinstance(layer, ModuleSpec)}
    return replace(
        spec,
        module=mixed(EditedStack, get_module(spec)),
        params={**spec.params, "edit": edit},
        submodules=replace(spec.submodules, **layers),
    )


class EditedStack:
    def __init__(self, config: Any, *args: Any, edit: Edit, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        await_borrowed_weights(self)
        if kwargs.get("is_mtp_layer"):
            return
        record_edit(self, edit)
        if edit.is_none:
            return
        built = self.modules()  # type: ignore[attr-defined]
        applied = {site for layer in built for site in getattr(layer, "edited_sites", ())}
        # In a pipeline, a stage may have no edited layer.
        if config.pipeline_model_parallel_size == 1 and (missing := set(edit.sites) - applied):
            raise DirgeoError(
                f"{' or '.join(sorted(missing))} would change nothing in this hybrid model, because none of "
                f"the layers that {edit} selects has the part to be edited. Choose layers that have "
                "attention (for residual-mlp, an MLP). Each symbol of the layer pattern counts as one "
                "layer."
            )
