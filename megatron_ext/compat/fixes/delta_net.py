"""Let Megatron's gated delta net train in plain torch, without flash-linear-attention (FLA)."""

from typing import Any

from megatron.core.ssm.gated_delta_net import common, gdn, gdn2
from torch import Tensor
from torch.nn import functional

from ...geometry.functional import as_output
from ..patching import patch


def allow_delta_net_without_fla() -> None:
    """Supply a convolution and a norm in plain torch for `--gdn-kernel-backend torch`, if FLA is missing.

    Upstream: the layer refuses to be built without FLA, even under --deterministic-mode, which uses none
    of it.
    """
    if not common.HAVE_FLA:
        patch(common, HAVE_FLA=True, l2norm=common.torch_l2norm)
        for variant in (gdn, gdn2):
            patch(variant, causal_conv1d=_convolve_with_silu)


def keep_the_norms_gradient() -> None:
    """Keep the gradients of the delta net's queries and keys in an fp32 run, if Megatron compiles their norm.

    Upstream: the norm returns the result of a cast. In fp32 the cast does nothing, and torch 2.11's compiler
    then passes zeros to the backward. See `as_output`.
    """
    forward = common._TorchL2Norm.forward

    def forward_with_own_output(ctx: Any, x: Tensor, eps: float) -> Tensor:
        return as_output(forward(ctx, x, eps))

    patch(common._TorchL2Norm, forward=staticmethod(forward_with_own_output))


def _convolve_with_silu(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, **_: Any
) -> tuple[Tensor, None]:
    """`x` is `[batch, tokens, channels]`, and `weight` is `[channels, taps]`."""
    assert cu_seqlens is None, "packed sequences need flash-linear-attention"
    channels, taps = weight.shape
    mixed = functional.conv1d(functional.pad(x.mT, (taps - 1, 0)), weight[:, None], bias, groups=channels)
    return functional.silu(mixed).mT, None


PATCHES = [allow_delta_net_without_fla, keep_the_norms_gradient]
