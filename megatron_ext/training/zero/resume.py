"""Whether a checkpoint's optimizer state fits this run's engine, found out before the model is built."""

from argparse import Namespace

from megatron.core.dist_checkpointing import check_is_distributed_checkpoint

from ...geometry.errors import DirgeoError
from ..optimizer_state import optimizer_origin
from ..resume import Start


def check_engine_can_load(start: Start | None, args: Namespace, zero: bool) -> None:
    if start is None:
        return
    if zero and not check_is_distributed_checkpoint(str(start.folder)):
        raise DirgeoError(
            f"--deepspeed reads torch_dist checkpoints, and {start.folder} is not one. Convert it first, "
            "without --deepspeed: --ckpt-convert-format torch_dist --ckpt-convert-save DIR."
        )
    if (saved := optimizer_origin(start, args)) is None:
        return
    optimizer = saved["optimizer"]
    if optimizer["use_distributed_optimizer"]:
        if zero and not saved["checkpoint"]["dist_ckpt_optim_fully_reshardable"]:
            raise DirgeoError(
                f"{start.folder} has the distributed optimizer's state in a form that only it can read.\n"
                "Save it once more without --deepspeed and with --dist-ckpt-optim-fully-reshardable, "
                "or pass --no-load-optim."
            )
    elif args.use_distributed_optimizer:
        raise DirgeoError(
            f"{start.folder} has the state of ZeRO or of Megatron's plain optimizer, which the distributed "
            "optimizer cannot read. Drop --use-distributed-optimizer, or pass --no-load-optim."
        )
    elif (args.fp16 or args.bf16) and not (optimizer["fp16"] or optimizer["bf16"]):
        raise DirgeoError(
            f"{start.folder} was trained in fp32, and has no master weights for a 16-bit run. "
            "Keep to fp32, or pass --no-load-optim."
        )
