"""Add DeepSpeed's flags to Megatron's parser."""

from argparse import ArgumentParser


def add_zero_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument(
        "--deepspeed", action="store_true", help="train with the ZeRO engine in place of Megatron's optimizer"
    )
    group.add_argument("--deepspeed_config", "--deepspeed-config", metavar="FILE", help="the engine's JSON")
    group.add_argument(
        "--zero-stage", type=int, choices=range(4), help="must agree with the JSON, if the JSON sets a stage"
    )
