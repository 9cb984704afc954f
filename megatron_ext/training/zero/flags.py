"""Add DeepSpeed's flags, and accept or refuse the flags of Megatron-DeepSpeed's launch scripts."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from ...errors import DirgeoError

RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"

# Megatron-DeepSpeed's flags that would change memory or speed -> what does the same here.
REPLACED = {
    "--checkpoint-num-layers": RECOMPUTE,
    "--partition-activations": f"{RECOMPUTE} --distribute-saved-activations",
    "--checkpoint-in-cpu": "--cpu-offloading-num-layers",
    "--cpu-optimizer": '"offload_optimizer": {"device": "cpu"} under "zero_optimization"',
    "--cpu_torch_adam": '"zero_force_ds_cpu_optimizer": false',
    "--remote-device": '"offload_param": {"device": "cpu"} under "zero_optimization"',
    "--ds-sequence-parallel-size": "--context-parallel-size, without --deepspeed",
}
# Accepted, because nothing is lost without them -> why.
NEEDLESS = {
    "--no-pipeline-parallel": "--pipeline-model-parallel-size alone decides",
    "--deepspeed-activation-checkpointing": "--recompute-granularity alone decides",
    "--contigious-checkpointing": "Megatron does the recomputing",
    "--synchronize-each-layer": "Megatron does the recomputing",
    "--profile-backward": "Megatron does the recomputing",
    "--universal-checkpoint": "every checkpoint loads under any layout",
    "--zero-reduce-scatter": "the JSON decides",
    "--zero-contigious-gradients": "the JSON decides",
    "--zero-reduce-bucket-size": "the JSON decides",
    "--zero-allgather-bucket-size": "the JSON decides",
    "--use-pin-memory": "the JSON decides",
}


def add_zero_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument(
        "--deepspeed", action="store_true", help="train with the ZeRO engine in place of Megatron's optimizer"
    )
    group.add_argument("--deepspeed_config", "--deepspeed-config", metavar="FILE", help="the engine's JSON")
    group.add_argument(
        "--zero-stage", type=int, choices=range(4), help="must agree with the JSON, where that names a stage"
    )
    for flag in (*REPLACED, *NEEDLESS):
        group.add_argument(flag, dest=flag, nargs="?", default=SUPPRESS, help=SUPPRESS)


def check_zero_flags(args: Namespace) -> list[str]:
    """Take Megatron-DeepSpeed's flags out of `args`, and return a note on each that has no effect."""
    given = {flag: vars(args).pop(flag) for flag in (*REPLACED, *NEEDLESS) if flag in args}
    if given.get("--ds-sequence-parallel-size") == "1":
        del given["--ds-sequence-parallel-size"]
    # Megatron knows --checkpoint-activations, and answers it by exiting with status 0.
    replaced = {"--checkpoint-activations": RECOMPUTE} if args.checkpoint_activations else {}
    replaced |= {flag: REPLACED[flag] for flag in given if flag in REPLACED}
    if replaced:
        raise DirgeoError("\n".join(f"{flag} is not supported. Use {way}." for flag, way in replaced.items()))
    if args.deepspeed and not args.deepspeed_config:
        raise DirgeoError("--deepspeed needs --deepspeed_config FILE. There are some in examples/deepspeed.")
    if not args.deepspeed and (args.deepspeed_config or args.zero_stage):
        flag = "--deepspeed_config" if args.deepspeed_config else "--zero-stage"
        raise DirgeoError(f"{flag} does nothing without --deepspeed. Add that, or drop this.")
    return [f"{flag} has no effect: {NEEDLESS[flag]}" for flag in given]
