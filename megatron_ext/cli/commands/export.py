"""Export a Megatron checkpoint as a Hugging Face model that carries its edit.

It runs on a CPU, and reads a torch_dist checkpoint from any parallel layout. It takes the architecture from
the checkpoint. The result is compared with Megatron's own model before the output folder is created.
"""

import argparse
from pathlib import Path

from ..shared import conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint", metavar="CHECKPOINT", type=Path, help="a run's folder, its --save, or one iter_* folder"
    )
    conversion.add_arguments(parser)
    add("--iteration", type=int, metavar="N", help="default: the last one that was saved")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as saved")
    add(
        "--tokenizer",
        metavar="NAME_OR_DIR",
        help="default: the one that the run used. Pass 'none' to export no tokenizer",
    )
    about = (
        "export even though this setting is refused. Use it for a setting that you know to be harmless, "
        "such as a spec"
    )
    add("--ignore-setting", nargs="+", action="extend", default=[], metavar="NAME", help=about)


def run(args: argparse.Namespace) -> None:
    import torch

    from ...convert import export_checkpoint

    with conversion.shared_options(args) as options:
        result = export_checkpoint(
            args.checkpoint,
            args.out,
            iteration=args.iteration,
            dtype=getattr(torch, args.dtype) if args.dtype else None,
            tokenizer=args.tokenizer,
            ignore_settings=[name.replace("-", "_") for name in args.ignore_setting],
            **options,
        )
    conversion.report(result, args.json)
