"""Add DeepSpeed's flags, and refuse the flags that the ZeRO engine cannot run with."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from ...errors import DirgeoError, Refusal, refuse_all
from ...settings.setting import flag_of
from ...settings.table import ROWS, uses_cuda_graphs

NATIVE = "Drop --deepspeed and pass --use-distributed-optimizer, which is Megatron's own ZeRO-1"
EITHER = "Drop one of the two"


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


def check_engine_supports(args: Namespace, stage: int, offload: bool) -> None:
    rules = _rules(args, stage, offload)
    refuse_all(Refusal(used, f"--deepspeed cannot run with {flag}", remedy) for used, flag, remedy in rules)


def _rules(args: Namespace, stage: int, offload: bool) -> Iterator[tuple[object, str, str]]:
    for name in ("pipeline_model_parallel_size", "context_parallel_size", "expert_model_parallel_size"):
        yield getattr(args, name) > 1, f"{flag_of(name)} {getattr(args, name)}", NATIVE
    yield args.dynamic_context_parallel, "--dynamic-context-parallel", NATIVE
    experts_differ = args.expert_tensor_parallel_size not in (None, args.tensor_model_parallel_size)
    yield args.num_experts and experts_differ, "--expert-tensor-parallel-size", NATIVE
    sharded = max(args.gtp_weight_remat_size, args.expert_gtp_weight_remat_size) > 1
    yield sharded, "--tensor-parallel-num-weight-shards", NATIVE
    yield args.optimizer != "adam", f"--optimizer {args.optimizer}", "Drop --deepspeed"
    yield args.fp8, "--fp8-format", NATIVE
    yield args.fp4, "--fp4-format", NATIVE
    yield uses_cuda_graphs(args), "--cuda-graph-impl", NATIVE
    yield args.rerun_mode == "report_determinism_stats", f"--rerun-mode {args.rerun_mode}", NATIVE
    yield args.loss_scale and not args.fp16, "--loss-scale but no --fp16", "Drop --loss-scale"
    yield args.ckpt_format != "torch_dist", f"--ckpt-format {args.ckpt_format}", "Use torch_dist"
    yield args.non_persistent_ckpt_type == "local", "--non-persistent-ckpt-type local", "Use global"
    # Not every mode of an asynchronous save copies what is on the host before training goes on.
    yield args.async_save and offload, "--async-save and offload", EITHER
    for setting in (row for row in ROWS if stage not in row.zero_stages and getattr(args, row.name)):
        if setting.zero_stages:
            yield True, f"{flag_of(setting.name)} at stage {stage}", "Drop it, or use stage 2"
        else:
            key = setting.zero_key
            yield True, flag_of(setting.name), f"Drop it: the JSON's {key} does that" if key else EITHER
