"""Megatron's local spec for a dense model leaves out --qk-l2-norm, which every other spec applies."""

from typing import Any

from megatron.core.ops.norm.torch_norm import L2Norm
from megatron.training.models import gpt


def install() -> None:
    make_spec = gpt._te_or_local_layer_spec

    def with_the_norm(config: Any, vp_stage: int | None) -> Any:
        spec = make_spec(config, vp_stage)
        if config.transformer.qk_l2_norm and not config.transformer.multi_latent_attention:
            attention = spec.submodules.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = L2Norm
        return spec

    gpt._te_or_local_layer_spec = with_the_norm
