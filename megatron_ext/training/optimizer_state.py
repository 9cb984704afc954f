"""Whether a checkpoint's optimizer state fits this run's layout."""

from argparse import Namespace
from typing import Any

from ..checkpoints.locate import RELEASE
from ..checkpoints.record import is_megatrons_own
from ..geometry.errors import DirgeoError
from .resume import Start


def optimizer_origin(start: Start | None, args: Namespace) -> dict[str, Any] | None:
    """The run config behind the optimizer state that this run will load, if it loads any.

    None as well for another tool's checkpoint, such as Megatron-Bridge's, whose config has other keys.
    """
    if (
        start is None
        or start.finetune
        or args.no_load_optim
        or args.skip_train
        or start.folder.name == RELEASE
    ):
        return None
    saved = start.run_config
    return saved if saved and is_megatrons_own(saved) and saved["checkpoint"]["save_optim"] else None


def check_layout(start: Start | None, args: Namespace) -> None:
    """Refuse optimizer state that does not fit this run, before the model is built."""
    if start is None or (saved := optimizer_origin(start, args)) is None:
        return
    # Megatron would notice this one, but it names the wrong flag.
    reshardable = (
        args.ckpt_format == "fsdp_dtensor" or saved["checkpoint"]["dist_ckpt_optim_fully_reshardable"]
    )
    if reshardable or not args.use_distributed_optimizer:
        return
    sizes = "tensor_model_parallel_size", "pipeline_model_parallel_size"
    before = [saved["model"]["transformer"][size] for size in sizes]
    if before != (now := [getattr(args, size) for size in sizes]):
        raise DirgeoError(
            "{} has optimizer state for TP {} × PP {}, and this run is TP {} × PP {}.\n".format(
                start.folder, *before, *now
            )
            + "Save it once more under its own layout with --dist-ckpt-optim-fully-reshardable, "
            "or pass --no-load-optim."
        )
