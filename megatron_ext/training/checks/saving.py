"""Refuse the flags on which Megatron would fail only at the first save or the first resume."""

from argparse import Namespace
from pathlib import Path

from megatron.core.dist_checkpointing.strategies.nvrx import NVRX_MIN_VERSION, has_nvrx_async_support
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training.checkpointing import checkpoint_exists
from megatron.training.models.gpt import GPTModelConfig

from ...errors import DirgeoError
from ...files import check_writable
from ...settings.setting import flag_of


def check_saving(args: Namespace) -> None:
    """Refuse what cannot be saved."""
    if args.async_save and not has_nvrx_async_support():
        raise DirgeoError(
            f"--async-save needs another package: pip install 'nvidia-resiliency-ext>={NVRX_MIN_VERSION}'. "
            "Or drop the flag."
        )
    fused = args.multi_latent_attention and args.mla_down_proj_fusion and args.transformer_impl != "local"
    by_parameter = not args.use_distributed_optimizer or args.dist_ckpt_optim_fully_reshardable
    if args.save and fused and by_parameter and args.ckpt_format == "torch_dist" and not args.no_save_optim:
        raise DirgeoError(
            "With --mla-down-proj-fusion, Megatron cannot save this optimizer's state. Drop the flag, or use "
            "--use-distributed-optimizer without --dist-ckpt-optim-fully-reshardable."
        )
    if args.save and "://" in args.save and checkpoint_exists(args.save):
        raise DirgeoError(
            f"--save {args.save} already holds a run. dirgeo cannot resume from object storage, so this "
            "launch would overwrite it. Copy the run to a local folder and pass that as --save, or choose "
            "another --save."
        )


def check_outputs(args: Namespace) -> None:
    """Refuse an output folder that cannot be written. Megatron would notice only at the first save."""
    logs = ("tensorboard_dir", "wandb_save_dir") if args.rank == args.world_size - 1 else ()
    for name in logs if args.skip_train else ("save", *logs):
        if (folder := getattr(args, name)) and "://" not in folder:
            check_writable(Path(folder, "any"), f"{flag_of(name)} {folder}")


def check_model_can_be_saved(model: GPTModelConfig) -> None:
    """Refuse tied embeddings if the last of several pipeline stages has multi-token prediction layers.

    Megatron adds a second output weight to that stage, and then fails an assertion at the first save.
    """
    last = model.transformer.pipeline_model_parallel_size - 1
    predicting = get_mtp_ranks(list(range(last + 1)), model.transformer)
    if last and last in predicting and model.share_embeddings_and_output_weights:
        raise DirgeoError(
            "Megatron cannot save or load tied embeddings with --mtp-num-layers in a pipeline. "
            "Pass --untie-embeddings-and-output-weights, or use one pipeline stage."
        )
