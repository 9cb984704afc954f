"""Let `generate_batch` run under a value edit.

It accepts only transformers' own attention implementations. While it runs, the model's config therefore names
`sdpa`, whose masks it builds, and the attention modules have a copy of the config that still names ours.
"""

import copy
from contextlib import ExitStack
from typing import Any

from torch import nn

from .interface import IMPLEMENTATION, set_until
from .layers import find_decoder


def allow_continuous_batching(model: nn.Module, undo: ExitStack) -> None:
    decoder, points = find_decoder(model)
    attentions = [layer.get_submodule(points.attention) for layer in getattr(decoder, points.layers)]
    for attention in attentions:
        undo.callback(setattr, attention, "config", attention.config)
    for part in model.modules():
        if hasattr(type(part), "init_continuous_batching"):
            set_until(undo, part, "init_continuous_batching", _Starter(part, attentions))
            set_until(undo, part, "_supports_flash_attn", False)  # or a 16-bit model would be switched to it


class _Starter:
    def __init__(self, model: Any, attentions: list[nn.Module]) -> None:
        self.model, self.attentions = model, attentions

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = self.model.config
        routed: Any = copy.copy(config.get_text_config())
        routed._attn_implementation = IMPLEMENTATION
        for attention in self.attentions:
            attention.config = routed
        with ExitStack() as on_error:
            on_error.callback(setattr, config.get_text_config(), "_attn_implementation", IMPLEMENTATION)
            config.get_text_config()._attn_implementation = "sdpa"
            manager = type(self.model).init_continuous_batching(self.model, *args, **kwargs)
            on_error.pop_all()
        manager._original_attn_impl = IMPLEMENTATION  # which it puts back when it stops
        return manager
