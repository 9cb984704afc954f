"""Add the flags of the commands that run or edit a Hugging Face model."""

import argparse
from typing import Any

from ...edit_flags import add_edit_flags, given_edit_flags
from ...errors import DirgeoError
from ...geometry.edit import SITES

STORED = "stored"


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16", STORED],
        help="default: float32 on a CPU, and elsewhere the dtype that the model is stored in",
    )


def device_and_dtype(args: argparse.Namespace) -> tuple[str, str | None]:
    """Return the device and the dtype for `load_model`. Also turn TF32 off for the rest of the process."""
    import torch

    from ...precision import turn_tf32_off

    turn_tf32_off()
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        on_cpu = torch.zeros(1, device=device).is_cpu
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].partition(". ")[0]
        raise DirgeoError(f"Cannot use --device {device}: {cause}. Choose another, such as cpu.") from None
    dtype = args.dtype or ("float32" if on_cpu else STORED)
    return device, None if dtype == STORED else dtype


def add_frozen_edit_flags(parser: argparse.ArgumentParser) -> None:
    """Add the launch script's edit flags, and the options that only analysis supports."""
    add_edit_flags(parser, SITES)
    parser.add_argument(
        "--heads", help="the query heads that a value site edits, like --layers (default all)"
    )


def given_frozen_edit_flags(args: argparse.Namespace) -> dict[str, Any]:
    return given_edit_flags(args) | ({} if args.heads is None else {"heads": args.heads})
