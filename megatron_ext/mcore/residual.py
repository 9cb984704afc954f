"""Apply the residual sites in a layer's bias-dropout-add slot."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from ..geometry.functional import edit_residual
from ..geometry.projection import Projection
from ..settings.table import uses_cuda_graphs

UpdateWithBias = tuple[Tensor, Tensor | None]
AddToStream = Callable[[UpdateWithBias, Tensor, float], Tensor]


def stream_stays_in_place(config: TransformerConfig) -> bool:
    """Whether the residual stream stays in memory until the backward pass.

    The features below free or reuse the memory of tensors, even if autograd has saved those tensors.
    """
    offloading = config.fine_grained_activation_offloading or config.cpu_offloading
    return not (offloading or config.overlap_moe_expert_parallel_comm or uses_cuda_graphs(config))


@dataclass(frozen=True)
class EditedResidual:
    """Edits the update, bias included, before dropout. Not a module, so no state dict sees it."""

    replaced: Callable[[bool, bool], AddToStream]
    projection: Projection
    result_is_kept: bool = False
    """Whether the new stream stays in memory until the backward pass, as the next norm's input."""

    def __call__(self, training: bool, fused: bool) -> AddToStream:
        return partial(self._add, training, fused)

    def _add(
        self, training: bool, fused: bool, update_with_bias: UpdateWithBias, stream: Tensor, dropout: float
    ) -> Tensor:
        update, bias = update_with_bias
        if self.replaced is get_bias_dropout_add and not (training and dropout > 0):
            return edit_residual(update, stream, self.projection, bias, result_is_kept=self.result_is_kept)
        edited = edit_residual(update, stream, self.projection, bias, add=False)
        return self.replaced(training, fused)((edited, None), stream, dropout)
