"""Refuse what a model with recurrent layers, or a `HybridModel`, would ignore or fail on."""

from argparse import Namespace
from collections.abc import Iterator

import torch
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.gated_delta_net import HAVE_FLA, HAVE_FLA_GDN2, HAVE_FLA_KDA

from ...errors import Refusal
from ...settings import hybrids
from ...settings.hybrids import ATTENTION, DELTA_NET, EXPERTS, KIMI_DELTA, LATENT, MAMBA, MLP
from ...settings.table import uses_cuda_graphs
from .delta_kernels import how_to_install, why_no_delta_kernels

PATTERN = "--hybrid-layer-pattern"
_LOCAL_SYMBOLS = f"{ATTENTION}{DELTA_NET}{MLP}{EXPERTS}|"


def hybrid_rules(args: Namespace, te_layers: bool, packing: str | None) -> Iterator[Refusal]:
    """`packing` is the flag that packs documents, if any."""
    yield Refusal(
        args.reset_attention_mask and not packing and hybrids.has_recurrent_layers(vars(args)),
        "Recurrent layers ignore --reset-attention-mask, so tokens would see other documents",
        "Drop the flag",
    )
    if hybrids.has_delta_net(vars(args)):
        yield from _delta_net_rules(args, packing)
    if pattern := hybrids.layer_pattern(vars(args)):
        yield from _symbol_rules(args, pattern, te_layers, packing)
        yield from _pattern_rules(args)
    else:
        variant = args.experimental_attention_variant
        yield Refusal(
            hybrids.has_other_attention(args) and not (te_layers or args.spec),
            f"--experimental-attention-variant {variant} needs Transformer Engine's layers",
            "Drop the flag, or run in NVIDIA's container",
        )


def _delta_net_rules(args: Namespace, packing: str | None) -> Iterator[Refusal]:
    on_gpu, kernel = torch.cuda.is_available(), args.gdn_kernel_backend
    has_kernels = HAVE_FLA_GDN2 if args.experimental_attention_variant == "gdn2" else HAVE_FLA
    yield Refusal(
        fault := on_gpu and kernel == "fla" and why_no_delta_kernels(has_kernels),
        f"{fault}, so the delta net has no kernels",
        f"{how_to_install()}, or pass --gdn-kernel-backend torch, which is slow",
    )
    yield Refusal(
        packing and (kernel == "torch" or args.deterministic_mode or not HAVE_FLA),
        f"{packing} packs several documents into one sequence, and the delta net's plain torch "
        "implementation cannot keep them apart",
        "Drop the flag, or use flash-linear-attention on a GPU without --deterministic-mode",
    )
    yield Refusal(
        not (args.swiglu or args.deterministic_mode),
        "The delta net uses the same activation function as the MLP, but the delta net's convolution "
        "supports only SiLU",
        "Pass --swiglu",
    )


def _symbol_rules(args: Namespace, pattern: str, te_layers: bool, packing: str | None) -> Iterator[Refusal]:
    others = sorted(set(pattern) - set(_LOCAL_SYMBOLS))
    yield Refusal(
        others and not (te_layers or args.spec),
        f"{PATTERN} contains {' '.join(others)}. Without Transformer Engine's layers, only these symbols "
        f"work: {' '.join(_LOCAL_SYMBOLS)}",
        "Change the pattern, or run in NVIDIA's container",
    )
    yield Refusal(
        MAMBA in pattern and not args.spec and not mamba_mixer.HAVE_MAMBA_SSM,
        f"{MAMBA} in {PATTERN} needs a GPU and mamba-ssm",
        f"Install mamba-ssm and causal-conv1d, or use {DELTA_NET}, which also runs in plain torch",
    )
    yield Refusal(
        KIMI_DELTA in pattern and not HAVE_FLA_KDA,
        f"{KIMI_DELTA} in {PATTERN} needs a GPU and flash-linear-attention",
        f"{how_to_install()}, or use {DELTA_NET}",
    )
    yield Refusal(
        packing and (MAMBA in pattern or KIMI_DELTA in pattern),
        f"{packing} is untested with {MAMBA} and {KIMI_DELTA}, whose state must be reset between documents",
        "Drop the flag",
    )
    yield Refusal(
        (EXPERTS in pattern) != bool(args.num_experts),
        f"--num-experts needs an {EXPERTS} layer in {PATTERN}, and an {EXPERTS} layer needs --num-experts",
        "Use both or neither",
    )
    yield Refusal(
        ATTENTION in pattern and args.multi_latent_attention,
        f"With --multi-latent-attention, Megatron does not apply rotary positions to the {ATTENTION} layers "
        f"of {PATTERN}",
        f"Use {LATENT} for every attention layer, or drop --multi-latent-attention and use {ATTENTION}",
    )


def _pattern_rules(args: Namespace) -> Iterator[Refusal]:
    ignored = {
        "--use-rope-scaling": args.use_rope_scaling,
        "--rotary-interleaved": args.rotary_interleaved,  # in its angles, but not where it applies them
        "--position-embedding-type mrope": args.position_embedding_type == "mrope",
        "--moe-layer-freq": args.moe_layer_freq != 1,
        "--heterogeneous-layers-config-path": args.heterogeneous_layers_config_path,
        "--dirgeo-no-query-norm": args.dirgeo_no_query_norm,
    }
    untested = {
        "--dirgeo-zero-attention-output": args.dirgeo_zero_attention_output,
        "--cuda-graph-impl": uses_cuda_graphs(args),
        "--overlap-moe-expert-parallel-comm": args.overlap_moe_expert_parallel_comm,
        "--dynamic-context-parallel": args.dynamic_context_parallel,
        "--linear-cp-layout contiguous": args.linear_cp_layout != "zigzag",
        "--attention-cp-layout contiguous": args.attention_cp_layout != "zigzag",
    }
    for flags, fault in ((ignored, "is ignored by a model built with"), (untested, "is not supported with")):
        yield from (
            Refusal(used, f"{flag} {fault} {PATTERN}", "Drop the flag") for flag, used in flags.items()
        )
