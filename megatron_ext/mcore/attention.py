"""Choose the attention classes that can carry a value edit."""

from dataclasses import replace
from typing import Any, NoReturn

from megatron.core.extensions import transformer_engine
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec, get_module
from torch import Tensor

from ..errors import DirgeoError
from ..geometry.edit import VALUE_EXCLUDE_SELF, Edit
from ..geometry.opaque_attention import edit_around
from ..geometry.projection import KernelNeeds, Projection
from .local.attention import TorchAttention
from .mixins import is_subclass, mixed
from .te.value_edit import TEValueEdit


def editable_attention(spec: Any, edit: Edit) -> Any:
    """The self-attention spec with a core that can apply `edit`.

    Megatron's dense local attention is replaced under every edit, `none` included, so that the arms of an
    A/B run the same kernel.
    """
    core = getattr(getattr(spec, "submodules", None), "core_attention", None)
    if edit.value_site is None:
        return with_core_attention(spec, TorchAttention) if core is DotProductAttention else spec
    module = get_module(spec) if isinstance(spec, ModuleSpec) else spec
    if not is_subclass(module, (SelfAttention, MLASelfAttention)):
        raise DirgeoError(
            f"{edit.value_site} needs SelfAttention or MLASelfAttention in every layer, not {module!r}. "
            "Use one of those, or a residual site."
        )
    return replace(
        with_core_attention(spec, _editable_core(core, edit)), module=mixed(_NoFusedDecoding, module)
    )


def _editable_core(core: Any, edit: Edit) -> type:
    if core is DotProductAttention:
        return TorchAttention
    # Without Transformer Engine its classes are mocks, which cannot be tested against.
    if transformer_engine.HAVE_TE and is_subclass(core, transformer_engine.TEDotProductAttention):
        return mixed(TEValueEdit, core)
    if edit.value_site != VALUE_EXCLUDE_SELF and is_subclass(core, DotProductAttention):
        return mixed(OutputEdit, core)
    raise DirgeoError(
        f"{edit.value_site} cannot edit the core attention {core!r}. "
        "Use DotProductAttention or TEDotProductAttention as the core attention. To keep your own, choose "
        "the site residual-attn or residual-mlp."
    )


def with_core_attention(spec: ModuleSpec, core: type) -> ModuleSpec:
    return replace(spec, submodules=replace(spec.submodules, core_attention=core))


class OutputEdit:
    """Applies `value-full` to the output of the base class, and so keeps all features of that class."""

    projection: Projection | None = None

    def start_editing(self, projection: Projection, exclude_self: bool) -> None:
        self.projection = projection

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def attend(*qkv: Tensor) -> Tensor:
            return super(OutputEdit, self).forward(*qkv, *args, **kwargs)  # type: ignore[misc]

        if self.projection is None:
            return attend(query, key, value)
        # An unknown attention may use its output for anything, so its backward pass gets the true output.
        return edit_around(attend, query, key, value, self.projection, needs=KernelNeeds.OUTPUT)


class _NoFusedDecoding:
    """Refuses Megatron's decoding kernels, which never call core attention.

    A caller can choose these kernels after start-up.
    """

    def flash_decode(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DirgeoError(
            "Flash decoding and dynamic batching would skip the edit at the value site. Use static "
            "batching, or generate from the model that `dirgeo export` writes."
        )

    flash_decode_and_prefill = flash_decode
