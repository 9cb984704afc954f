"""Run core attention on torch's fused kernels, for runs without Transformer Engine."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from ...errors import DirgeoError
from ...geometry.attention import edited_attention
from ...geometry.opaque_attention import edit_around
from ...geometry.projection import Projection
from ...geometry.torch_attention import plain_attention, torch_kernel
from .masks import visible_keys, window_of


class TorchAttention(DotProductAttention):
    """Megatron's local attention, with its settings and checkpoint keys but without its T×T matrix."""

    def __init__(
        self, *args: Any, k_channels: int | None = None, v_channels: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if v_channels:  # in latent attention; Megatron's dense attention would assume the size of the keys
            self.hidden_size_per_partition = self.num_attention_heads_per_partition * v_channels
        self.projection: Projection | None = None
        self.exclude_self = False
        self.window = window_of(self.config, self.layer_number)
        # Query-key layer scaling divides this by the layer number, and the dense softmax undoes that.
        self.scale = self.softmax_scale * (self.scale_mask_softmax.scale or 1)
        self.fusable = (
            self.attn_mask_type == AttnMaskType.causal
            and getattr(self, "softcap", None) is None  # new in Megatron 0.21
            and (self.config.window_size is None or self.config.window_size[1] == 0)
        )

    def start_editing(self, projection: Projection, exclude_self: bool) -> None:
        if exclude_self and not (self.fusable and self.attention_dropout.p == 0):
            raise DirgeoError(
                "value-exclude-self needs plain causal attention, without dropout or softcapping. Use "
                "value-full."
            )
        self.projection, self.exclude_self = projection, exclude_self

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        if (
            not self.fusable
            or attention_bias is not None
            or (self._drops and self.softmax_offset is not None)
        ):
            # Megatron's dense attention does these, and refuses a bias.
            options = attention_mask, attn_mask_type, attention_bias, packed_seq_params
            forward = super().forward
            return self._edit_output(lambda *qkv: forward(*qkv, *options), query, key, value)
        visible = visible_keys(query, key, attention_mask, self.window, packed_seq_params)
        if query.dim() == 3:
            return self._attend(query[:, None], key[:, None], value[:, None], visible).squeeze(1)
        return self._attend(query, key, value, visible)

    @property
    def _drops(self) -> bool:
        return self.training and self.attention_dropout.p > 0

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        if self._drops:
            return self._edit_output(partial(self._attend_with_dropout, visible=visible), query, key, value)
        kernel = torch_kernel(query, key, self.scale, visible)
        return edited_attention(
            query, key, value, kernel, self.projection, self.exclude_self, sinks=self.softmax_offset
        ).flatten(-2)

    def _edit_output(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        if self.projection is None:
            return attend(query, key, value)
        return edit_around(attend, query, key, value, self.projection)

    def _attend_with_dropout(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None
    ) -> Tensor:
        # Each tensor rank drops its own entries. Under sequence parallelism the layer has forked already.
        with nullcontext() if self.config.sequence_parallel else get_cuda_rng_tracker().fork():
            return plain_attention(query, key, value, visible, self.scale, self.attention_dropout.p).flatten(
                -2
            )
