"""Add DeepSpeed's flags, and check that they go together."""

from argparse import ArgumentParser, Namespace

from ...errors import DirgeoError


def add_zero_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument(
        "--deepspeed", action="store_true", help="train with the ZeRO engine in place of Megatron's optimizer"
    )
    group.add_argument("--deepspeed_config", "--deepspeed-config", metavar="FILE", help="the engine's JSON")
    group.add_argument(
        "--zero-stage", type=int, choices=range(4), help="must agree with the JSON, where that names a stage"
    )


def check_zero_flags(args: Namespace) -> None:
    if args.deepspeed and not args.deepspeed_config:
        raise DirgeoError("--deepspeed needs --deepspeed_config FILE. There are some in examples/deepspeed.")
    if not args.deepspeed and (args.deepspeed_config or args.zero_stage):
        flag = "--deepspeed_config" if args.deepspeed_config else "--zero-stage"
        raise DirgeoError(f"{flag} does nothing without --deepspeed. Add that, or drop this.")
