"""Let latent attention run without Transformer Engine.

It tests its tensors against Transformer Engine's quantised class, which is then None, and fails at step 1.
"""

from megatron.core.transformer import multi_latent_attention

from ..patching import patch


def install() -> None:
    if multi_latent_attention.QuantizedTensor is None:
        patch(multi_latent_attention, QuantizedTensor=())  # nothing is an instance of it
