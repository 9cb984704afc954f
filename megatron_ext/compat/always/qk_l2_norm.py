"""Apply --qk-l2-norm in Megatron's local spec for a dense model, the only spec that omits it."""

from typing import Any

from megatron.core.ops.norm.torch_norm import L2Norm
from megatron.training.models import gpt

from ..patching import wrap


def install() -> None:
    @wrap(gpt, "_te_or_local_layer_spec")
    def with_the_norm(make_spec: Any, config: Any, vp_stage: int | None) -> Any:
        spec = make_spec(config, vp_stage)
        if config.transformer.qk_l2_norm and not config.transformer.multi_latent_attention:
            attention = spec.submodules.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = L2Norm
        return spec
