"""Let multi-token prediction layers be built without Transformer Engine.

The layer tests its projection against two inference classes. Their bases are then mocks, so they are mocks
too, and `isinstance` raises.
"""

from megatron.core.extensions import transformer_engine
from megatron.core.transformer import multi_token_prediction

from ..patching import patch


def install() -> None:
    if not transformer_engine.HAVE_TE:
        patch(multi_token_prediction, is_inference_column_parallel_linear=lambda module: False)
