"""Refuse the checkpoints of the other backend that Megatron would load into the wrong places."""

from argparse import Namespace

from ..checkpoints.record import is_megatrons_own
from ..geometry.errors import DirgeoError
from .optimizer_state import optimizer_origin
from .resume import Start


def check_other_backend(start: Start | None, args: Namespace) -> None:
    if start is None or not (saved := start.run_config) or not is_megatrons_own(saved):
        return
    backend = saved["model"]["transformer"]["transformer_impl"]
    if backend == args.transformer_impl:
        return
    both = f"{start.folder} is from --transformer-impl {backend}, and this run uses {args.transformer_impl}"
    # The backends name their norms differently, and Megatron would leave them at their initial values.
    if (form := saved["checkpoint"]["ckpt_format"]) != "torch_dist":
        raise DirgeoError(
            f"{both}. Its weights cannot move in --ckpt-format {form}.\n"
            "Convert it on its own backend: --ckpt-convert-format torch_dist --ckpt-convert-save DIR."
        )
    if optimizer_origin(start, args) is None:
        return
    optimizer = saved["optimizer"]
    if optimizer["optimizer"] != "adam":
        raise DirgeoError(
            f"{both}. Only Adam's state can move. Pass --no-load-optim to go on from its weights."
        )
    # The backends order their parameters differently, and flat optimizer buffers would load regardless.
    if (
        optimizer["use_distributed_optimizer"]
        and not saved["checkpoint"]["dist_ckpt_optim_fully_reshardable"]
    ):
        raise DirgeoError(
            f"{both}. The distributed optimizer saved its state in that backend's order.\n"
            "Save it once more on that backend with --dist-ckpt-optim-fully-reshardable, "
            "or pass --no-load-optim."
        )
