"""Watch one layer of a model while it trains, to see whether the layer really applies its edit.

A loss falls just as well when the edit has been dropped on the way from the flags to the layer.
"""

from functools import partial
from typing import Any

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from ...geometry import reference
from ...geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP, Edit


class LayerProbe:
    """Keeps the tensors of the first layer's latest forward pass. Make it before the model is built."""

    def __init__(self) -> None:
        self.seen: dict[str, Tensor] = {}
        self.search = torch.nn.modules.module.register_module_forward_pre_hook(self._find_layer)

    def distance(self, site: str, edit: Edit) -> float:
        """The relative error of the tensor that `site` changes, against the reference under `edit`."""
        seen, scales = self.seen, (edit.parallel_scale, edit.perp_scale)
        if site in (RESIDUAL_ATTN, RESIDUAL_MLP):
            got, wanted = seen["layer"], seen["stream"]
            for name, update in (RESIDUAL_ATTN, seen["attention"]), (RESIDUAL_MLP, seen["mlp"]):
                wanted = wanted + (reference.edit(update, wanted, *scales) if name in edit.sites else update)
        else:
            qkv, scale = (seen["q"], seen["k"], seen["v"]), seen["q"].size(-1) ** -0.5
            got = seen["core"]
            wanted = reference.attention(*qkv, scale, edit.value_site, *scales, edit.scope).flatten(2)
        return float((got - wanted).norm() / wanted.norm())

    def _find_layer(self, module: Any, inputs: tuple) -> None:
        if not isinstance(module, TransformerLayer):
            return
        self.search.remove()
        attention = module.self_attention
        parts = {"layer": module, "attention": attention, "core": attention.core_attention, "mlp": module.mlp}
        for name, part in parts.items():
            part.register_forward_hook(partial(self._keep, name), with_kwargs=True)

    def _keep(self, name: str, module: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        """Keep a module's tensors.

        A tuple's second item is a context or a bias, and this model has neither.
        """
        tensors = {name: output[0] if isinstance(output, tuple) else output}
        if name == "layer":
            tensors["stream"] = args[0] if args else kwargs["hidden_states"]
        elif name == "core":
            tensors |= dict(zip("qkv", args, strict=False))
        self.seen |= {key: x.detach().to(torch.float64, copy=True) for key, x in tensors.items()}
