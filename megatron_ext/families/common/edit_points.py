"""Describe the modules of a transformers model at which an edit is applied."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ...errors import DirgeoError
from ...formats import FOUND_POINTS
from ...geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP

DELTA_NET_LAYER = "linear_attention"
"""Its name in a config's `layer_types`."""


@dataclass(frozen=True)
class Branch:
    """A sub-layer, as two modules of its layer: the stream enters `start`, and the update leaves `end`.

    If `end` is a dropout, the update is its input. `end` is never a linear layer. Adapters wrap those and
    quantizers replace them, so the edit would miss the adapter's part or be lost.
    """

    start: str
    end: str


@dataclass(frozen=True)
class EditPoints:
    """The modules of a family at which an edit is applied. The defaults are Llama's."""

    layers: str = "layers"
    attention: str = "self_attn"
    attention_branch: Branch = Branch("input_layernorm", "self_attn")
    mlp_branch: Branch = Branch("post_attention_layernorm", "mlp")
    delta_net: str = ""
    """The module that ends the attention branch in a delta-net layer."""

    is_found: bool = False
    """Whether these were found from a model, and not stated by a family's module."""
    recurrent: tuple[int, ...] = ()
    """The layers of a hybrid that have no softmax attention."""
    value_obstacle: str = ""
    """Why the value sites could not be proved, if so."""
    residual_obstacle: str = ""

    def acts_in(self, site: str, layer: int) -> bool:
        """Return whether `site` is edited in this layer.

        As in Megatron's GPT, residual-attn also edits a delta net, but no other recurrent layer.
        """
        without_attention = (RESIDUAL_MLP, RESIDUAL_ATTN) if self.delta_net else (RESIDUAL_MLP,)
        return layer not in self.recurrent or site in without_attention

    def to_dict(self) -> dict[str, Any]:
        return FOUND_POINTS.stamp({**asdict(self), "recurrent": list(self.recurrent)})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "EditPoints":
        try:
            fields = FOUND_POINTS.upgrade(stored, "The record of the model's edit points")
            branches = {name: Branch(**fields[name]) for name in ("attention_branch", "mlp_branch")}
            return cls(**{**fields, **branches, "recurrent": tuple(fields["recurrent"])})
        except (KeyError, TypeError):
            raise DirgeoError(
                "This model's config lists where to apply the edit, and that list is damaged. Run `dirgeo "
                "edit` on the stock model again."
            ) from None
