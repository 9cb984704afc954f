"""Let Megatron's gated delta net run without flash-linear-attention (FLA)."""

from typing import Any

from megatron.core.ssm.gated_delta_net import common, gdn, gdn2
from torch import Tensor
from torch.nn import functional

from ..patching import patch


def allow_delta_net_without_fla() -> None:
    """Give `--gdn-kernel-backend torch` a convolution and a norm in plain torch, where FLA is missing.

    Upstream: the layer refuses to be built without FLA, even under --deterministic-mode, which uses none
    of it.
    """
    if not common.HAVE_FLA:
        patch(common, HAVE_FLA=True, l2norm=common.torch_l2norm)
        for variant in (gdn, gdn2):
            patch(variant, causal_conv1d=_convolve_with_silu)


def _convolve_with_silu(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, **_: Any
) -> tuple[Tensor, None]:
    """`x` is `[batch, tokens, channels]`, and `weight` is `[channels, taps]`."""
    assert cu_seqlens is None, "packed sequences need flash-linear-attention"
    channels, taps = weight.shape
    mixed = functional.conv1d(functional.pad(x.mT, (taps - 1, 0)), weight[:, None], bias, groups=channels)
    return functional.silu(mixed).mT, None


PATCHES = [allow_delta_net_without_fla]
