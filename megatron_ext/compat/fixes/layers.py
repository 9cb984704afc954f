"""Fix how Megatron builds its layers, and the gradients that they get."""

import copy
from typing import Any

import torch
from megatron.core.extensions import transformer_engine
from megatron.core.ops.norm.torch_norm import L2Norm, WrappedTorchNorm
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from megatron.training.models import dist_utils, gpt
from torch import Tensor
from torch.nn import functional

from ..patching import patch, wrap


def apply_qk_l2_norm() -> None:
    """Apply --qk-l2-norm on the local backend.

    Upstream: the local spec for a dense model omits the norm without a word. Every other spec has it.
    """

    @wrap(gpt, "_te_or_local_layer_spec")
    def with_the_norm(make_spec: Any, config: Any, vp_stage: int | None) -> Any:
        spec = make_spec(config, vp_stage)
        if config.transformer.qk_l2_norm and not config.transformer.multi_latent_attention:
            attention = spec.submodules.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = L2Norm
        return spec


def extend_torch_norms() -> None:
    """Let torch's norms run with sequence parallelism and with --apply-layernorm-1p.

    A norm works token by token. So sequence parallelism needs only a mark on its parameters, which makes
    Megatron sum their gradients over the tensor-parallel ranks. --apply-layernorm-1p stores the gain minus 1.

    Upstream: Megatron's wrapper refuses both.
    """

    @wrap(WrappedTorchNorm, "__new__")
    def build_with_both(build: Any, cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = plain.layernorm_zero_centered_gamma = False
        norm = build(cls, plain, *args, **kwargs)
        if config.layernorm_zero_centered_gamma:
            norm.__class__ = _ZERO_CENTRED[type(norm)]
            torch.nn.init.zeros_(norm.weight)
        if config.sequence_parallel:
            for parameter in norm.parameters():
                parameter.sequence_parallel = True
        return norm


# Both norms work in fp32, as Transformer Engine does: in bf16, adding 1 would round a small weight away.


class ZeroCentredLayerNorm(torch.nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        gain, bias = self.weight.float() + 1, self.bias.float()
        return functional.layer_norm(x.float(), self.normalized_shape, gain, bias, self.eps).to(x.dtype)


class ZeroCentredRMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float() + 1
        return functional.rms_norm(x.float(), self.normalized_shape, gain, self.eps).to(x.dtype)


_ZERO_CENTRED = {torch.nn.LayerNorm: ZeroCentredLayerNorm, torch.nn.RMSNorm: ZeroCentredRMSNorm}


def allow_latent_attention_without_te() -> None:
    """Let latent attention run without Transformer Engine.

    Upstream: it tests its tensors against Transformer Engine's quantised class, which is then None, and
    fails at step 1.
    """
    if multi_latent_attention.QuantizedTensor is None:
        patch(multi_latent_attention, QuantizedTensor=())  # nothing is an instance of it


def allow_token_prediction_without_te() -> None:
    """Let multi-token prediction layers be built without Transformer Engine.

    Upstream: the layer tests its projection against two inference classes. Their bases are then mocks, so
    they are mocks too, and `isinstance` raises.
    """
    if not transformer_engine.HAVE_TE:
        patch(multi_token_prediction, is_inference_column_parallel_linear=lambda module: False)


def move_after_cpu_initialization() -> None:
    """Move the model to the GPU after CPU initialization.

    FSDP places the weights itself. So does the ZeRO engine, which replaces the function that is patched here.

    Upstream: under --use-cpu-initialization Megatron leaves the model on the CPU, where its optimizer
    refuses it.
    """

    @wrap(dist_utils, "_ddp_wrap")
    def move_and_wrap(ddp_wrap: Any, chunks: list[Any], *args: Any, **kwargs: Any) -> Any:
        if not (kwargs["use_torch_fsdp2"] or kwargs["use_megatron_fsdp"]):
            for chunk in chunks:
                if chunk.config.use_cpu_initialization:
                    chunk.cuda(torch.cuda.current_device())
        return ddp_wrap(chunks, *args, **kwargs)


PATCHES = [
    apply_qk_l2_norm,
    extend_torch_norms,
    allow_latent_attention_without_te,
    allow_token_prediction_without_te,
    move_after_cpu_initialization,
]
