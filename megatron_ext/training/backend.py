"""Fit the flags to the machine, so that one command line runs with or without a GPU, TE and Apex."""

from argparse import Namespace
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.transformer.enums import AttnBackend

from ..geometry.edit import VALUE_EXCLUDE_SELF, Edit
from ..geometry.errors import DirgeoError

_CONTAINER = "run in NVIDIA's container"


def pick_backend(args: Namespace, edit: Edit) -> list[str]:
    """Change the flags that only choose kernels, and say what was picked. None changes the model."""
    gpu = torch.cuda.is_available()
    # What each pick looks like as a flag -> the argument and its value.
    picks: dict[str, tuple[str, Any]] = {}
    if not gpu:
        picks["--distributed-backend gloo"] = "distributed_backend", "gloo"
        picks["no --log-memory-to-tensorboard"] = "log_memory_to_tensorboard", False
    if not HAVE_TE:
        _refuse_transformer_engine_features(args)
        picks["--transformer-impl local"] = "transformer_impl", "local"
        picks["--no-rope-fusion"] = "apply_rope_fusion", False
        picks["no --moe-grouped-gemm"] = "moe_grouped_gemm", False
        picks["no --moe-permute-fusion"] = "moe_permute_fusion", False
        picks["no --tp-comm-overlap"] = "tp_comm_overlap", False
    transformer_engine = HAVE_TE and args.transformer_impl != "local"
    if not transformer_engine:
        picks["--no-persist-layer-norm"] = "no_persist_layer_norm", True
    elif edit.value_site == VALUE_EXCLUDE_SELF and args.attention_backend == AttnBackend.auto:
        picks["--attention-backend fused"] = "attention_backend", AttnBackend.fused
    if not (gpu and find_spec("fused_weight_gradient_mlp_cuda")):
        picks["--no-gradient-accumulation-fusion"] = "gradient_accumulation_fusion", False
    if not (gpu and find_spec("scaled_masked_softmax_cuda")):
        picks["--no-masked-softmax-fusion"] = "masked_softmax_fusion", False
    if not args.reset_attention_mask:
        # It would be the causal mask, which the kernels apply without a T×T tensor.
        picks["--no-create-attention-mask-in-dataloader"] = "create_attention_mask_in_dataloader", False

    changed = [flag for flag, (name, value) in picks.items() if getattr(args, name) != value]
    vars(args).update(picks.values())
    torch_attention = not transformer_engine or args.attention_backend == AttnBackend.local
    if torch_attention:
        _refuse_its_attention_features(args)
    device = (
        torch.cuda.get_device_name(args.local_rank % torch.cuda.device_count())
        if gpu
        else "CPU (no GPU found)"
    )
    backend = "torch's fused attention" if torch_attention else "Transformer Engine"
    return [f"backend: {backend} on {device}", *([f"picked: {', '.join(changed)}"] if changed else [])]


def _refuse_transformer_engine_features(args: Namespace) -> None:
    """These change the numbers or the layout, so they are not ours to switch off."""
    features = {
        "--fp8-format": args.fp8,
        "--fp4-format": args.fp4,
        # torch's norms would hand fp32 to 16-bit weights.
        "--fp32-residual-connection": args.fp32_residual_connection and (args.bf16 or args.fp16),
        "--sequence-packing-scheduler": args.sequence_packing_scheduler,
        "--use-varlen-dataset": args.use_varlen_dataset and not args.varlen_sbhd_validation,
    }
    if used := [flag for flag, value in features.items() if value]:
        raise DirgeoError(f"{used[0]} needs Transformer Engine and a GPU. Drop the flag, or {_CONTAINER}.")


def _refuse_its_attention_features(args: Namespace) -> None:
    """Transformer Engine may be installed and yet not chosen."""
    features = {
        "--context-parallel-size": args.context_parallel_size > 1,
        "--qk-clip": args.qk_clip,
        "--log-max-attention-logit": args.log_max_attention_logit,
    }
    if used := [flag for flag, value in features.items() if value]:
        remedy = "choose no local --transformer-impl or --attention-backend" if HAVE_TE else _CONTAINER
        raise DirgeoError(f"{used[0]} needs Transformer Engine's attention. Drop the flag, or {remedy}.")
