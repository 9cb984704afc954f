"""Refuse the flags that need what this run lacks, where Megatron would fail without giving the cause."""

from argparse import Namespace
from collections.abc import Iterator

import torch
from megatron.core.optimizer.emerging_optimizers import HAVE_EMERGING_OPTIMIZERS

from ...errors import Refusal
from ...settings.table import uses_cuda_graphs


def feature_rules(args: Namespace) -> Iterator[Refusal]:
    yield from _flag_rules(args)
    yield from _size_rules(args)
    yield from _fsdp_rules(args)
    if not torch.cuda.is_available():
        yield from _without_gpu(args)


def _flag_rules(args: Namespace) -> Iterator[Refusal]:
    yield Refusal(
        args.optimizer not in ("adam", "sgd") and not HAVE_EMERGING_OPTIMIZERS,
        f"--optimizer {args.optimizer} needs another package",
        "Run `pip install emerging-optimizers`, or choose adam or sgd",
    )
    yield Refusal(
        args.dataloader_type == "external",
        "--dataloader-type external is for a script that brings its own data loader",
        "Choose single or cyclic",
    )
    yield Refusal(
        "Multimodal" in str(args.tokenizer_type),
        f"--tokenizer-type {args.tokenizer_type} is for images and text",
        "Choose a text tokenizer",
    )
    yield Refusal(
        not args.perform_initialization and not (args.load or args.pretrained_checkpoint),
        "--no-initialization leaves the weights unset",
        "Drop it, or pass --load",
    )
    yield Refusal(
        args.quick_geglu and args.bias_gelu_fusion and not (args.num_experts or args.use_te_activation_func),
        "Megatron has no fused --quick-geglu for a dense MLP",
        "Pass --no-bias-gelu-fusion",
    )


def _size_rules(args: Namespace) -> Iterator[Refusal]:
    yield Refusal(
        args.ffn_hidden_size == 0,
        "The MLP's width is 0: with --swiglu, Megatron rounds the default width down to a multiple of 64",
        f"Pass --ffn-hidden-size {4 * (args.hidden_size or 0)}",
    )


def _fsdp_rules(args: Namespace) -> Iterator[Refusal]:
    yield Refusal(
        args.ckpt_format == "torch_dcp" and (args.save or args.load),
        "Megatron can save a checkpoint in --ckpt-format torch_dcp, but cannot resume from it",
        "Drop --ckpt-format. The default, torch_dist, also works with --use-torch-fsdp2",
    )
    yield Refusal(
        args.use_megatron_fsdp and args.megatron_fsdp_version == 2 and args.swiglu and args.save,
        "Megatron cannot save a model with --swiglu under --megatron-fsdp-version 2",
        "Choose version 1",
    )
    yield Refusal(
        args.use_megatron_fsdp and args.ckpt_convert_format,
        "Megatron cannot apply --ckpt-convert-format under --use-megatron-fsdp",
        "Drop --ckpt-convert-format: `dirgeo export` reads Megatron-FSDP checkpoints without conversion",
    )


def _without_gpu(args: Namespace) -> Iterator[Refusal]:
    features = {
        "--cuda-graph-impl": uses_cuda_graphs(args),
        "--async-save": args.async_save,  # nvidia-resiliency-ext would hang at the first save
        "--use-megatron-fsdp": args.use_megatron_fsdp,
        "--use-torch-fsdp2": args.use_torch_fsdp2,
        "--use-nccl-ub": args.nccl_ub,
        "--use-sharp": args.use_sharp,
        "--optimizer-cuda-graph": args.optimizer_cuda_graph,
        "--init-model-with-meta-device": args.init_model_with_meta_device,
        "--pipeline-model-parallel-comm-backend": args.pipeline_model_parallel_comm_backend,
    }
    return (Refusal(used, f"{flag} needs a GPU", "Drop the flag") for flag, used in features.items())
