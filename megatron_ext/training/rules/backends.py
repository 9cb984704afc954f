"""Refuse the flags that a backend would ignore, or would fail on once the job has started.

These rules apply under every edit, `none` included. The rules of the edits are in `settings/table.py`.
"""

from argparse import Namespace
from collections.abc import Iterator
from itertools import combinations

from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.utils import is_layer_window_attention
from megatron.core.utils import is_te_min_version

from ...errors import Refusal
from ...settings.hybrids import has_other_attention, layer_pattern
from ...settings.table import uses_cuda_graphs
from ..backend import Backend, counts_vary
from ..step.documents import context_ranks, pads_documents
from .hybrids import hybrid_rules

DOCUMENTS = "--dataloader-inter-document-masking"
CONTEXT = "--context-parallel-size"
FLASH, FUSED, UNFUSED = AttnBackend.flash, AttnBackend.fused, AttnBackend.unfused


def backend_rules(args: Namespace) -> Iterator[Refusal]:
    backend = Backend.of(args)
    yield from _te_only_features(args, backend)
    yield from _mlp_rules(args, backend)
    yield from _latent_rules(args)
    yield from hybrid_rules(args, backend.te_layers, _packing_flag(args))
    yield from _mask_rules(args, backend)
    yield from _te_attention_rules(args) if backend.te_attention else _torch_attention_rules(args)


def _te_only_features(args: Namespace, backend: Backend) -> Iterator[Refusal]:
    """Refuse the features that need Transformer Engine, where it is not in use.

    They change the numbers, the weights or the memory, so dirgeo must not switch them off silently.
    """
    # TE's GELU is the tanh approximation, and torch's is exact.
    gelu = not (args.swiglu or args.squared_relu or args.quick_geglu)
    of_the_library = {
        "--sequence-packing-scheduler": args.sequence_packing_scheduler,
        "--use-varlen-dataset": _is_varlen(args),
        "--use-precision-aware-optimizer": args.use_precision_aware_optimizer,
        "--moe-latent-size": args.moe_latent_size,
    }
    of_the_layers = {
        "--fp8-format": args.fp8,
        "--fp8-param-gather": args.fp8_param_gather,
        "--fp4-format": args.fp4,
        # torch's norms would hand fp32 to 16-bit weights.
        "--fp32-residual-connection": args.fp32_residual_connection and (args.bf16 or args.fp16),
        "--use-te-activation-func with GELU": args.use_te_activation_func and gelu,
        "--use-transformer-engine-op-fuser with GELU": args.use_transformer_engine_op_fuser and gelu,
        "A LayerNorm on a latent query without --q-lora-rank": (
            _is_rankless(args) and args.normalization != "RMSNorm" and not args.dirgeo_no_query_norm
        ),
        "--moe-mlp-glu-interleave-size": args.moe_mlp_glu_interleave_size,
        "--moe-single-grouped-weight": args.moe_single_grouped_weight,
        "--moe-single-grouped-bias": args.moe_single_grouped_bias,
        "--use-grouped-gemm-for-shared-expert": args.use_grouped_gemm_for_shared_expert,
        "--delay-wgrad-compute": args.delay_wgrad_compute,
        "--overlap-dispatch-backward-with-experts-wgrad": args.overlap_dispatch_backward_with_experts_wgrad,
        "--cpu-offloading-num-layers": args.cpu_offloading_num_layers,
    }
    of_the_attention = {
        CONTEXT: context_ranks(args) > 1,
        "--dynamic-context-parallel": args.dynamic_context_parallel,
        "--qk-clip": args.qk_clip,
        "--log-max-attention-logit": args.log_max_attention_logit,
    }
    for features, present, part, local in (
        (of_the_library, backend.te_installed, " and a GPU", ""),
        (of_the_layers, backend.te_layers, "'s layers", "--transformer-impl"),
        (of_the_attention, backend.te_attention, "'s attention", "--transformer-impl or --attention-backend"),
    ):
        remedy = f"do not set {local} to local" if backend.te_installed else "run in NVIDIA's container"
        for flag, used in features.items():
            yield Refusal(
                used and not present, f"{flag} needs Transformer Engine{part}", f"Drop the flag, or {remedy}"
            )


def _is_rankless(args: Namespace) -> bool:
    return args.multi_latent_attention and args.qk_layernorm and args.q_lora_rank is None


def _latent_rules(args: Namespace) -> Iterator[Refusal]:
    yield Refusal(
        args.dirgeo_no_query_norm and not _is_rankless(args),
        "--dirgeo-no-query-norm works only with both --multi-latent-attention and --qk-layernorm, and "
        "without --q-lora-rank",
        "Drop the flag",
    )
    yield Refusal(
        args.multi_latent_attention and args.position_embedding_type == "yarn",
        "Megatron fails on --position-embedding-type yarn in latent attention",
        "Pass --position-embedding-type rope --rope-type yarn",
    )
    yield Refusal(
        args.multi_latent_attention
        and args.attention_latent_norm_epsilon not in (None, args.layernorm_epsilon)
        and not has_other_attention(args),
        "Megatron ignores --attention-latent-norm-epsilon in plain latent attention",
        "Drop that flag. Use --norm-epsilon, which sets the epsilon of every norm",
    )


def _mlp_rules(args: Namespace, backend: Backend) -> Iterator[Refusal]:
    selective = args.recompute_activations or args.recompute_granularity == "selective"
    recomputed, pattern = selective and "mlp" in (args.recompute_modules or ()), args.moe_layer_freq
    has_dense_layers = not args.num_experts or (0 in pattern if isinstance(pattern, list) else pattern > 1)
    yield Refusal(
        recomputed and has_dense_layers and args.add_bias_linear,
        "--recompute-modules mlp hangs in its first backward pass if the MLP has biases",
        "Remove mlp from --recompute-modules, or use --recompute-granularity full",
    )
    biased = args.num_experts and args.add_bias_linear
    tensor_ranks = args.expert_tensor_parallel_size or args.tensor_model_parallel_size
    yield Refusal(
        biased and not backend.te_layers and tensor_ranks * args.expert_model_parallel_size == 1,
        "Megatron's local backend fails on experts with biases, if all experts are on one rank",
        "Pass --disable-bias-linear",
    )
    is_one_by_one = not (args.moe_grouped_gemm or layer_pattern(vars(args)) or args.skip_train)
    returns_view = backend.te_layers and is_te_min_version("2.19") and not is_te_min_version("2.20")
    yield Refusal(  # Megatron adds the bias to the layer's output in place
        biased and is_one_by_one and returns_view,
        "Without grouped GEMM, experts that have biases fail on this Transformer Engine",
        "Pass --moe-grouped-gemm",
    )
    fused_gelu = args.bias_gelu_fusion and not (args.swiglu or args.squared_relu or args.quick_geglu)
    yield Refusal(
        biased and backend.te_layers and args.moe_grouped_gemm and fused_gelu,
        "--moe-grouped-gemm does not support the fused bias and GELU",
        "Pass --no-bias-gelu-fusion, which uses the exact GELU",
    )
    yield Refusal(
        backend.te_layers and args.moe_mlp_glu_interleave_size and not args.moe_grouped_gemm,
        "--moe-mlp-glu-interleave-size is ignored without grouped GEMM",
        "Pass --moe-grouped-gemm",
    )


def _mask_rules(args: Namespace, backend: Backend) -> Iterator[Refusal]:
    has_middle_stages = args.pipeline_model_parallel_size > 2 or any(
        getattr(args, name)
        for name in ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
    )
    has_middle_stages |= str(args.pipeline_model_parallel_layout or layer_pattern(vars(args))).count("|") > 1
    ignored = {
        "by Transformer Engine's attention": backend.te_attention,
        "by the middle stages of a pipeline": has_middle_stages,
        "under --no-create-attention-mask-in-dataloader": not args.create_attention_mask_in_dataloader,
    }
    for where, applies in ignored.items():
        yield Refusal(
            applies and args.reset_attention_mask and not args.dataloader_inter_document_masking,
            f"--reset-attention-mask is ignored {where}, so tokens would see other documents",
            f"Pass {DOCUMENTS} in its place",
        )
    yield Refusal(
        counts_vary(args) and args.fp16 and args.loss_scale and not args.calculate_per_token_loss,
        "The micro-batches of this run have different numbers of loss tokens, so dirgeo sums the token "
        "losses instead of averaging them. A constant --loss-scale that suits the average would make the "
        "gradients overflow",
        "Drop --loss-scale. Or choose a smaller scale that suits the sum, and pass "
        "--calculate-per-token-loss to confirm your choice",
    )
    if args.window_size:
        left, right = args.window_size
        yield Refusal(
            right != 0,
            f"--window-size {left},{right} is not causal, and only the local backend supports that",
            f"Pass --window-size {left},0",
        )


def _torch_attention_rules(args: Namespace) -> Iterator[Refusal]:
    """Refuse the masks that Megatron's dense attention lacks. It runs softcapping, and sinks with dropout."""
    dense = {
        "--attn-logit-softcapping": args.attn_logit_softcapping is not None,
        "--softmax-type and --attention-dropout": args.softmax_type != "vanilla" and args.attention_dropout,
    }
    for flag in (flag for flag, used in dense.items() if used):
        yield Refusal(
            packing := _packing_flag(args),
            f"{flag} with {packing} needs Transformer Engine's attention",
            "Drop one of them",
        )
        yield Refusal(
            args.window_size and args.window_size[0] < 0,
            f"With {flag}, a -1 (no limit) in --window-size would mask every token",
            "Drop --window-size",
        )


def _te_attention_rules(args: Namespace) -> Iterator[Refusal]:
    yield Refusal(
        args.attn_logit_softcapping is not None and not is_te_min_version("2.20.0.dev0"),
        "--attn-logit-softcapping needs Transformer Engine 2.20 or later",
        "Upgrade it, or pass --attention-backend local",
    )
    yield from _kernel_rules(args)
    if context_ranks(args) > 1 or args.dynamic_context_parallel:
        for layer in range(args.num_layers or 0):
            # Megatron refuses a list of another length.
            yield from _exchange_rules(args, args.cp_comm_type[layer % len(args.cp_comm_type)], layer + 1)
    if pads_documents(args):
        yield from _padded_document_rules(args)


def _kernel_rules(args: Namespace) -> Iterator[Refusal]:
    """Refuse a mix of settings that none of TE's three attention kernels supports. TE fails at step 1."""
    settings = [
        (
            args.attention_backend != AttnBackend.auto,
            f"--attention-backend {args.attention_backend.name}",
            {args.attention_backend},
        ),
        (not (args.bf16 or args.fp16), "fp32 (no --bf16 or --fp16)", {UNFUSED}),
        (context_ranks(args) > 1 or args.dynamic_context_parallel, CONTEXT, {FLASH, FUSED}),
        (args.attn_logit_softcapping is not None, "--attn-logit-softcapping", {FLASH, UNFUSED}),
        (args.softmax_type != "vanilla", f"--softmax-type {args.softmax_type}", {FUSED, UNFUSED}),
        (args.qk_clip, "--qk-clip", {FUSED, UNFUSED}),
        (args.log_max_attention_logit, "--log-max-attention-logit", {FUSED, UNFUSED}),
        (
            _has_window(args) and args.attention_dropout > 0,
            f"--window-size with --attention-dropout {args.attention_dropout:g}",
            {FLASH, UNFUSED},
        ),
        (not _has_flash_attention(), "no flash-attn installed", {FUSED, UNFUSED}),
    ]
    kernels = {name: able for used, name, able in settings if used}
    found: list[set[str]] = []
    for size in (2, 3):
        for names in combinations(kernels, size):
            if not set.intersection(*(kernels[name] for name in names)) and not any(
                smaller <= set(names) for smaller in found
            ):
                found.append(set(names))
                fault = f"Transformer Engine has no attention kernel for {' and '.join(names)}"
                yield Refusal(True, fault, "Change one of them")


def _exchange_rules(args: Namespace, kind: str, layer_number: int) -> Iterator[Refusal]:
    """Refuse the settings that one layer's --cp-comm-type does not support."""
    flag = f"--cp-comm-type {kind}"
    yield Refusal(
        kind not in ("p2p", "a2a", "all_gather", "a2a+p2p"),
        f"{flag} is unknown",
        "Choose p2p, a2a, all_gather or a2a+p2p",
    )
    yield Refusal(
        args.attention_cp_layout == "contiguous" and not has_other_attention(args),
        "Megatron's GPT model has no --attention-cp-layout contiguous",
        "Drop the flag",
    )
    yield Refusal(
        kind in ("p2p", "a2a+p2p")
        and _has_window(args)
        and is_layer_window_attention(args.window_size, args.window_attn_skip_freq, layer_number),
        f"{flag} cannot run with --window-size",
        "Use a2a or all_gather for the sliding-window layers",
    )
    yield Refusal(
        kind != "a2a" and args.softmax_type != "vanilla",
        f"{flag} cannot run with --softmax-type {args.softmax_type}",
        "Pass --cp-comm-type a2a",
    )
    packing = _packing_flag(args)
    yield Refusal(
        packing and kind in ("all_gather", "a2a+p2p") and not is_te_min_version("2.18.0.dev0"),
        f"{flag} with {packing} needs Transformer Engine 2.18 or later",
        "Upgrade it, or choose p2p or a2a",
    )
    if kind in ("a2a", "a2a+p2p") and args.num_attention_heads:
        levels = args.hierarchical_context_parallel_sizes
        ranks = levels[0] if kind == "a2a+p2p" and levels else context_ranks(args)
        grouped = args.group_query_attention and not args.multi_latent_attention
        total = (grouped and args.num_query_groups) or args.num_attention_heads
        heads = max(total // args.tensor_model_parallel_size, 1)
        yield Refusal(
            heads % ranks,
            f"{flag} cannot divide a tensor rank's {heads} key-value heads among {ranks} context ranks",
            "Choose p2p or all_gather, or lower the tensor or context parallel size",
        )


def _padded_document_rules(args: Namespace) -> Iterator[Refusal]:
    """Refuse what needs a fixed token count. With padded documents, it varies by rank and by micro-batch."""
    both = f"{DOCUMENTS} with {CONTEXT} pads each document"
    fixed_shapes = {
        "--tp-comm-overlap": args.tp_comm_overlap,
        "--cuda-graph-impl": uses_cuda_graphs(args),
        f"--moe-token-dispatcher-type {args.moe_token_dispatcher_type}": (
            args.num_experts and args.moe_token_dispatcher_type == "allgather"
        ),
    }
    for flag, used in fixed_shapes.items():
        remedy = "Choose alltoall" if "dispatcher" in flag else "Drop one of the three"
        yield Refusal(used, f"{both}, and {flag} needs micro-batches of one length", remedy)
    yield Refusal(
        args.num_experts
        and "seq_aux_loss" in args.moe_router_load_balancing_type
        and args.micro_batch_size > 1,
        f"{both}, so seq_aux_loss could not tell the samples of a micro-batch apart",
        "Pass --micro-batch-size 1",
    )


def _has_flash_attention() -> bool:
    from transformer_engine.pytorch.attention.dot_product_attention.utils import FlashAttentionUtils as found

    return found.is_installed or found.v3_is_installed or found.v4_is_installed


def _has_window(args: Namespace) -> bool:
    return bool(args.window_size) and args.window_size[0] >= 0


def _is_varlen(args: Namespace) -> bool:
    return args.use_varlen_dataset and not args.varlen_sbhd_validation


def _packing_flag(args: Namespace) -> str | None:
    flags = {
        DOCUMENTS: args.dataloader_inter_document_masking,
        "--sft": args.sft,
        "--use-varlen-dataset": _is_varlen(args),
        "--sequence-packing-scheduler": args.sequence_packing_scheduler,
    }
    return next((flag for flag, used in flags.items() if used), None)
