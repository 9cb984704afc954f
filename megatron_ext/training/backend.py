"""Fit the flags to the machine, so that one command line runs with or without a GPU, TE and Apex."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.transformer.enums import AttnBackend

from ..geometry.edit import VALUE_EXCLUDE_SELF, Edit
from ..precision import TF32_VARIABLE, turn_tf32_off, uses_tf32
from ..settings.hybrids import has_delta_net, layer_pattern, predicts_further
from .step.documents import context_ranks

type Picks = dict[str, tuple[str, Any]]
"""Settings that dirgeo picks for the user: the flag as it is printed -> the argument and its value."""


class Backend(NamedTuple):
    """How much of the run is Transformer Engine's (TE). Each field implies the one before it."""

    te_installed: bool
    te_layers: bool
    te_attention: bool

    @classmethod
    def of(cls, args: Namespace) -> Self:
        layers = HAVE_TE and args.transformer_impl != "local"
        return cls(HAVE_TE, layers, layers and args.attention_backend != AttnBackend.local)


def pick_backend(args: Namespace, edit: Edit) -> list[str]:
    """Choose the kernels and how the loss is averaged, and say what was picked. No pick changes the model."""
    gpu, backend = torch.cuda.is_available(), Backend.of(args)
    picks = _for_the_machine(args, gpu) | _for_the_backend(args, backend, edit) | _for_the_loss(args)
    changed = [flag for flag, (name, value) in picks.items() if getattr(args, name) != value]
    vars(args).update(picks.values())
    if backend.te_attention and args.apply_query_key_layer_scaling:
        os.environ.setdefault("NVTE_APPLY_QK_LAYER_SCALING", "1")  # TE takes this setting in no other way
    if not (args.bf16 or args.fp16) and uses_tf32() and os.environ.get(TF32_VARIABLE) == "1":
        turn_tf32_off()
        others = ", except in Transformer Engine's layers" if backend.te_layers else ""
        changed.append(f"fp32 in place of the TF32 of {TF32_VARIABLE}=1{others}")

    device = (
        torch.cuda.get_device_name(args.local_rank % torch.cuda.device_count())
        if gpu
        else "CPU (no GPU found)"
    )
    name = "Transformer Engine" if backend.te_attention else "torch's fused attention"
    if backend.te_layers and not backend.te_attention:
        name += " between Transformer Engine's layers"
    return [f"backend: {name} on {device}", *([f"picked: {', '.join(changed)}"] if changed else [])]


@contextmanager
def local_attention_allowed(args: Namespace) -> Iterator[None]:
    """Hide `--attention-backend local` from Megatron's validation, which accepts it only for BERT."""
    chosen = args.attention_backend
    if chosen == AttnBackend.local:
        args.attention_backend = AttnBackend.auto
    try:
        yield
    finally:
        args.attention_backend = chosen


def accept_megatrons_spellings(args: Namespace) -> None:
    """Translate two values that Megatron's help and messages ask for, but that Megatron then fails on."""
    args.cp_comm_type = ["all_gather" if kind == "allgather" else kind for kind in args.cp_comm_type]
    if args.attention_backend == AttnBackend.local and args.spec == ["local"]:
        args.spec = None


def _for_the_machine(args: Namespace, gpu: bool) -> Picks:
    picks: Picks = {}
    if not gpu:
        picks["--distributed-backend gloo"] = "distributed_backend", "gloo"
        picks["no --log-memory-to-tensorboard"] = "log_memory_to_tensorboard", False
        picks["no --log-device-memory-used"] = "log_device_memory_used", False
        picks["no --record-memory-history"] = "record_memory_history", False
        if has_delta_net(vars(args)):
            picks["--gdn-kernel-backend torch"] = "gdn_kernel_backend", "torch"
            picks["no --gdn-pre-gated-delta-rule-fusion"] = "gdn_pre_gated_delta_rule_fusion", False
            picks["no --gdn-gated-output-norm-fusion"] = "gdn_gated_output_norm_fusion", False
        if not args.use_pytorch_profiler:
            picks["no --profile (Nsight needs a GPU; --use-pytorch-profiler does not)"] = "profile", False
    if not find_spec("fused_weight_gradient_mlp_cuda"):
        picks["--no-gradient-accumulation-fusion"] = "gradient_accumulation_fusion", False
    # Apex's causal softmax would ignore the documents' mask.
    if args.reset_attention_mask or not (gpu and find_spec("scaled_masked_softmax_cuda")):
        picks["--no-masked-softmax-fusion"] = "masked_softmax_fusion", False
    if not args.reset_attention_mask:
        # The loader would build only the causal mask, which the kernels apply without a T×T tensor.
        picks["--no-create-attention-mask-in-dataloader"] = "create_attention_mask_in_dataloader", False
    return picks


def counts_vary(args: Namespace) -> bool:
    """Return whether the number of tokens in the loss differs between micro-batches."""
    masks_padding = args.allow_ambiguous_pad_tokens or args.null_tokenizer_pad_id >= 0
    has_whole_samples = args.sft or args.use_varlen_dataset or args.sequence_packing_scheduler
    # No token is predicted across the end of a document, and context parallelism pads each document.
    by_document = args.dataloader_inter_document_masking and (
        predicts_further(vars(args)) or context_ranks(args) > 1
    )
    return bool(args.eod_mask_loss or masks_padding or has_whole_samples or by_document)


def _for_the_loss(args: Namespace) -> Picks:
    """Average the loss per token if the micro-batches have different token counts.

    By default Megatron takes the mean of the micro-batches' means, which depends on how the batch is split.
    """
    picks: Picks = {}
    if counts_vary(args):
        picks["--calculate-per-token-loss"] = "calculate_per_token_loss", True
        picks["no --ddp-average-in-collective"] = "ddp_average_in_collective", False
        if predicts_further(vars(args)):
            picks["--mtp-normalize-loss-by-main-tokens"] = "mtp_normalize_loss_by_main_tokens", True
    return picks


def _for_the_backend(args: Namespace, backend: Backend, edit: Edit) -> Picks:
    picks: Picks = {}
    if not backend.te_installed:
        picks["--transformer-impl local"] = "transformer_impl", "local"
        picks["--no-rope-fusion"] = "apply_rope_fusion", False
        picks["no --moe-permute-fusion"] = "moe_permute_fusion", False
        picks["no --moe-router-fusion"] = "moe_router_fusion", False
        if args.cross_entropy_fusion_impl == "te":
            picks["--cross-entropy-fusion-impl native"] = "cross_entropy_fusion_impl", "native"
    if not backend.te_layers:
        picks["--no-persist-layer-norm"] = "no_persist_layer_norm", True
        picks["no --moe-grouped-gemm"] = "moe_grouped_gemm", False
        picks["no --moe-use-grouped-tensor"] = "moe_use_grouped_tensor", False
        picks["no --tp-comm-overlap"] = "tp_comm_overlap", False
        picks["no --use-te-activation-func"] = "use_te_activation_func", False
        picks["no --use-transformer-engine-op-fuser"] = "use_transformer_engine_op_fuser", False
    elif args.num_experts and (args.moe_grouped_gemm or layer_pattern(vars(args))) and args.add_bias_linear:
        # This fusion is on by default, and grouped experts with biases refuse it.
        picks["--no-bias-dropout-fusion"] = "bias_dropout_fusion", False
    if backend.te_attention and (edit.value_site, args.attention_backend) == (
        VALUE_EXCLUDE_SELF,
        AttnBackend.auto,
    ):
        picks["--attention-backend fused"] = "attention_backend", AttnBackend.fused
    return picks
