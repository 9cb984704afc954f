"""The architectures that can be edited, and where each one keeps its parts."""

from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..geometry.edit import Edit
from ..geometry.errors import DirgeoError
from ..geometry.selection import ALL


@dataclass(frozen=True)
class Branch:
    """A sub-layer, as two modules of its layer: the stream enters `norm`, and the update leaves `end`.

    Where `end` is a dropout, the update enters it. It is never a linear layer: adapters wrap those and
    quantizers replace them, and the edit would miss the adapter's part or be lost.
    """

    norm: str
    end: str


@dataclass(frozen=True)
class Family:
    name: str
    """How the names of its classes in transformers begin."""
    head: str = "ForCausalLM"
    base: str = "Model"
    config: str = "Config"
    layers: str = "layers"
    attention: str = "self_attn"
    attention_branch: Branch = Branch("input_layernorm", "self_attn")
    mlp_branch: Branch = Branch("post_attention_layernorm", "mlp")


_GEMMA3 = Family(
    "Gemma3",
    head="ForConditionalGeneration",
    # What reaches the stream is the output of a second norm.
    attention_branch=Branch("input_layernorm", "post_attention_layernorm"),
    mlp_branch=Branch("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)

# By the stock `model_type`.
FAMILIES = {
    "gpt2": Family(
        "GPT2",
        head="LMHeadModel",
        layers="h",
        attention="attn",
        attention_branch=Branch("ln_1", "attn.resid_dropout"),
        mlp_branch=Branch("ln_2", "mlp.dropout"),
    ),
    "gpt_neox": Family(
        "GPTNeoX", attention="attention", attention_branch=Branch("input_layernorm", "attention")
    ),
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3Moe"),
    "gemma3": _GEMMA3,
    "gemma3_text": replace(_GEMMA3, head="ForCausalLM", base="TextModel", config="TextConfig"),
}

EDITED_PREFIX = "dirgeo_"
"""An edited model's `model_type` is this, then the stock one."""


def family_of(config: PreTrainedConfig) -> Family:
    if (model_type := config.model_type.removeprefix(EDITED_PREFIX)) not in FAMILIES:
        raise DirgeoError(
            f"dirgeo cannot edit a model of type {model_type!r}. It supports {', '.join(FAMILIES)}."
        )
    if getattr(config, "add_cross_attention", False):
        raise DirgeoError("dirgeo cannot edit a model with cross-attention. Use a decoder-only model.")
    return FAMILIES[model_type]


def check_edit(config: PreTrainedConfig, edit: Edit) -> None:
    """Refuse an edit that a model with this config cannot take, before any weights are read."""
    if edit.is_none:
        return
    family_of(config)
    edit.layer_indices(config.get_text_config().num_hidden_layers)
    edit.head_indices(config.get_text_config().num_attention_heads)
    if edit.heads != ALL and not edit.value_site:
        raise DirgeoError(
            f"{edit.sites[0]} acts after the heads are mixed. Choose heads at a value site only."
        )


def find_decoder(model: nn.Module) -> tuple[PreTrainedModel, Family]:
    """The module that holds the text layers, under any head or wrapper."""
    parts: list[PreTrainedModel] = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not parts:
        raise DirgeoError(f"Expected a transformers model, not {type(model).__name__}.")
    family, text_config = family_of(parts[0].config), parts[0].config.get_text_config()
    for part in parts:
        if family.layers in dict(part.named_children()) and part.config.model_type == text_config.model_type:
            return part, family
    raise DirgeoError(
        f"{type(model).__name__} is not built like {family.name}. Load it with the stock class."
    )


def layers_of(model: nn.Module) -> nn.ModuleList:
    decoder, family = find_decoder(model)
    return getattr(decoder, family.layers)
