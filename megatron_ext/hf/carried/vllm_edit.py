"""Put an edit into a model that vLLM's Transformers backend is building.

vLLM is imported by name, because transformers refuses remote code that has an import statement for a package
that is not installed.
"""

from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...errors import DirgeoError
from ...families.common.edit_points import EditPoints
from ...geometry.edit import Edit
from .layer_edit import Arguments, LayerEdit
from .vllm_attention import edited_attention

_WAITING = "dirgeo_waiting"
IN_TRANSFORMERS = "Run this model with transformers."


def is_built_by_vllm(config: PreTrainedConfig) -> bool:
    return config._attn_implementation in ("vllm", "vllm_mla")


def install_in_vllm(config: PreTrainedConfig, layers: nn.ModuleList, points: EditPoints, edit: Edit) -> None:
    """Arrange for each layer to be edited once vLLM has given it its attention.

    Until then vLLM replaces the layer's modules, and their hooks would be lost.
    """
    _check_servable(config, layers, edit)
    _watch_for_attention()
    for layer in layers if config.model_type.endswith("gpt2") else ():
        layer.get_submodule("attn.c_proj").register_forward_pre_hook(_split_into_tokens)
    for index in edit.layer_indices(len(layers)):
        waiting = _ServedLayerEdit(edit, index, config.num_attention_heads)
        waiting.attach_check(layers[index], ExitStack())
        setattr(layers[index].get_submodule(points.attention), _WAITING, (waiting, layers[index], points))


def _split_into_tokens(projection: Any, args: Arguments) -> Tensor:
    """Fix GPT-2, which runs all tokens together when vLLM's attention returns them without a batch."""
    return args[0].view(1, -1, projection.nx)


class _ServedLayerEdit(LayerEdit):
    remedy = (
        "This release of vLLM builds its layers in a way that the model's code does not support. Use vLLM "
        "0.36, or upgrade dirgeo and run `dirgeo refresh` on the model's folder."
    )


def _check_servable(config: PreTrainedConfig, layers: nn.ModuleList, edit: Edit) -> None:
    if edit.is_for_analysis_only:
        raise DirgeoError(f"The edit {edit} is for analysis, and vLLM cannot serve it. {IN_TRANSFORMERS}")
    if config.model_type.endswith("gpt2") and _vllm_config().parallel_config.tensor_parallel_size > 1:
        raise DirgeoError("vLLM cannot split the layers of an edited GPT-2. Drop --tensor-parallel-size.")
    has_experts = any(hasattr(layer.mlp, "experts") for layer in layers)
    # Megatron GPT hides from vLLM the experts that its kernels would get wrong.
    if has_experts and getattr(config, "num_experts", True) and config.hidden_act not in ("silu", "swish"):
        raise DirgeoError(
            f"vLLM would run these experts with SiLU in place of {config.hidden_act}. {IN_TRANSFORMERS}"
        )


def _vllm_config() -> Any:
    return import_module("vllm.config").get_current_vllm_config()


@cache
def _watch_for_attention() -> None:
    def on_registration(owner: nn.Module, name: str, child: Any) -> Any:
        if name != "attn" or _WAITING not in vars(owner):
            return None
        layer_edit, layer, points = vars(owner).pop(_WAITING)
        layer_edit.attach_residual_sites(layer, points, ExitStack())
        return edited_attention(child, layer_edit, _vllm_config())

    nn.modules.module.register_module_module_registration_hook(on_registration)
