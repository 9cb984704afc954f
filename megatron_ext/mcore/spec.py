"""Put an `Edit` into a layer or block spec."""

from dataclasses import replace
from typing import Any

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec, get_module
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from ..checkpoints.guard import admit_edited_checkpoints
from ..compat import mend_gradients, mend_sink_gradients
from ..errors import DirgeoError
from ..geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP, VALUE_EXCLUDE_SELF, Edit
from ..geometry.projection import Projection
from .attention import editable_attention
from .borrowed_weights import await_borrowed_weights
from .bridge_checkpoints import guard_bridge_checkpoints
from .hybrid import edited_stack, is_recurrent, is_stack
from .mixins import is_subclass, mixed
from .qkv.attention import can_fuse, with_fused_qkv
from .qkv.paths import FUSED, MEGATRON_FUSED, PLAIN
from .record import record_edit
from .refusals import check_latent_gradients, check_supported, report_slow_passes
from .residual import EditedResidual, stream_stays_in_place


def add_edit[Spec: ModuleSpec | TransformerBlockSubmodules](
    spec: Spec, edit: Edit, *, fused_qkv: bool = False
) -> Spec:
    """Return a copy of a spec whose layers apply `edit`.

    The layers gain no parameters and keep their checkpoint keys. Multi-token prediction layers stay unedited,
    and so do a hybrid stack's recurrent layers. A GPT's delta-net layers get only the residual sites.

    Args:
        spec: the spec of a layer, a block or a hybrid stack.
        edit: what the layers apply.
        fused_qkv: on Transformer Engine, split, normalise and rotate q, k and v in one pass. That saves much
            of what a value edit costs, so use the same setting for the baseline. A layer that cannot fuse
            keeps Megatron's path, and its `qkv_path` says which path it uses. With a QK-norm, leave this off
            under FSDP and ZeRO-3, which gather a norm's weights only when the norm is called.

    Raises:
        DirgeoError: if `spec` is of another kind, or already has an edit. The layers raise it when they are
            built with a setting under which the edit would be skipped or wrong.
    """
    if not edit.is_none:
        admit_edited_checkpoints()
    mend_gradients()
    guard_bridge_checkpoints()
    if isinstance(spec, TransformerBlockSubmodules):
        return replace(
            spec, layer_specs=[add_edit(layer, edit, fused_qkv=fused_qkv) for layer in spec.layer_specs]
        )
    if is_stack(spec):
        return edited_stack(
            spec, edit, lambda layer: _edited_layer(layer, edit, in_hybrid=True, fused_qkv=fused_qkv)
        )
    if isinstance(spec, ModuleSpec) and is_subclass(get_module(spec), TransformerBlock):
        return replace(spec, submodules=add_edit(spec.submodules, edit, fused_qkv=fused_qkv))
    return _edited_layer(spec, edit, fused_qkv=fused_qkv)


def _edited_layer(spec: Any, edit: Edit, **options: bool) -> Any:
    module: Any = get_module(spec) if isinstance(spec, ModuleSpec) else None
    if not is_subclass(module, TransformerLayer):
        raise DirgeoError(
            f"Cannot add an edit to {module or spec!r}. Pass either a TransformerBlockSubmodules, or the "
            "ModuleSpec of a TransformerLayer, TransformerBlock or HybridStack."
        )
    if is_subclass(module, EditedLayer):
        raise DirgeoError(
            f"This spec already has the edit {spec.params['edit']}. Start from the unedited spec, and list "
            "all the sites in one Edit."
        )
    return replace(spec, module=mixed(EditedLayer, module), params={**spec.params, "edit": edit, **options})


class EditedLayer(TransformerLayer):
    """Fills a layer's attention and residual slots.

    The layer fills them itself, because one spec serves many layers and only the built layer knows its
    global number. Megatron's model builder also overwrites `core_attention` in a finished spec.
    """

    def __init__(
        self,
        config: TransformerConfig,
        submodules: TransformerLayerSubmodules,
        *args: Any,
        edit: Edit,
        in_hybrid: bool = False,
        fused_qkv: bool = False,
        **kwargs: Any,
    ) -> None:
        mixer = submodules.self_attention
        has_mixer = not (in_hybrid and mixer is IdentityOp)
        has_attention = has_mixer and not is_recurrent(mixer)
        has_mlp = not (in_hybrid and submodules.mlp is IdentityOp)
        fused_qkv = fused_qkv and can_fuse(mixer, config)
        if has_attention:
            attention = editable_attention(mixer, edit)
            submodules = replace(
                submodules, self_attention=with_fused_qkv(attention) if fused_qkv else attention
            )
        super().__init__(config, submodules, *args, **kwargs)
        self.qkv_path = FUSED if fused_qkv else MEGATRON_FUSED if config.fused_single_qkv_rope else PLAIN
        check_supported(config, edit)
        mend_sink_gradients(config)
        check_latent_gradients(self.self_attention, config)
        if not in_hybrid:  # the stack does it for all its layers
            await_borrowed_weights(self)
        report_slow_passes(config, edit, fused_qkv)
        self.edited_sites: tuple[str, ...] = ()
        if self.is_mtp_layer:
            return
        if not in_hybrid:
            record_edit(self, edit, self.layer_number - 1)
        if self.layer_number - 1 not in edit.layer_indices(config.num_layers):
            return
        has_place = {RESIDUAL_ATTN: has_mixer, RESIDUAL_MLP: has_mlp}
        sites = tuple(site for site in edit.sites if has_place.get(site, has_attention))
        self.edited_sites = sites
        if edit.value_site in sites:
            group = self.tp_group if self.tp_group is not None and self.tp_group.size() > 1 else None
            self.self_attention.core_attention.start_editing(
                Projection.of(edit, group), exclude_self=edit.value_site == VALUE_EXCLUDE_SELF
            )
        stays = stream_stays_in_place(config)
        if RESIDUAL_ATTN in sites:
            self.self_attn_bda: Any = EditedResidual(self.self_attn_bda, Projection.of(edit), stays)
        if RESIDUAL_MLP in sites:
            self.mlp_bda: Any = EditedResidual(self.mlp_bda, Projection.of(edit), stays)

    def set_scales(self, parallel_scale: float, perp_scale: float) -> None:
        """Change the scales of every site, between two training steps."""

        def rescaled(projection: Projection) -> Projection:
            return replace(projection, parallel_scale=parallel_scale, perp_scale=perp_scale)

        for part in self.self_attention.modules():
            if isinstance(projection := getattr(part, "projection", None), Projection):
                part.projection = rescaled(projection)
        for slot in ("self_attn_bda", "mlp_bda"):
            if isinstance(residual := getattr(self, slot), EditedResidual):
                setattr(self, slot, replace(residual, projection=rescaled(residual.projection)))
