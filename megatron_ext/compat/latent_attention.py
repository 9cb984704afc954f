"""Without Transformer Engine, latent attention fails at its first step.

It tests its tensors against Transformer Engine's quantised class, which is then None.
"""

from megatron.core.transformer import multi_latent_attention


def install() -> None:
    if multi_latent_attention.QuantizedTensor is None:
        multi_latent_attention.QuantizedTensor = ()  # nothing is an instance of it
