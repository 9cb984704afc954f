"""Refuse the flags that DeepSpeed's ZeRO engine cannot run with, and the faults of its JSON."""

from argparse import Namespace
from collections.abc import Iterator

from megatron.training.config import PretrainConfigContainer

from ...errors import Refusal
from ...settings.hybrids import KIMI_DELTA, has_other_attention, layer_pattern
from ...settings.setting import flag_of
from ...settings.table import ROWS, uses_cuda_graphs
from ..zero.config import read_engine

NATIVE = "Drop --deepspeed and pass --use-distributed-optimizer, which is Megatron's own ZeRO-1"
EITHER = "Drop one of the two"


def zero_rules(args: Namespace, run: PretrainConfigContainer | None) -> Iterator[Refusal]:
    yield Refusal(
        args.deepspeed and not args.deepspeed_config,
        "--deepspeed needs --deepspeed_config FILE",
        "See examples/deepspeed for such files",
    )
    for flag, used in {"--deepspeed_config": args.deepspeed_config, "--zero-stage": args.zero_stage}.items():
        fault = f"{flag} does nothing without --deepspeed"
        yield Refusal(used and not args.deepspeed, fault, f"Add --deepspeed, or drop {flag}")
    engine = read_engine(args, is_validated=run is not None)
    yield from engine.refusals
    if engine.stage:
        for used, flag, remedy in _unsupported(args, engine.stage, bool(engine.offloaded)):
            yield Refusal(used, f"--deepspeed cannot run with {flag}", remedy)


def _unsupported(args: Namespace, stage: int, offload: bool) -> Iterator[tuple[object, str, str]]:
    for name in ("pipeline_model_parallel_size", "context_parallel_size", "expert_model_parallel_size"):
        yield getattr(args, name) > 1, f"{flag_of(name)} {getattr(args, name)}", NATIVE
    yield args.dynamic_context_parallel, "--dynamic-context-parallel", NATIVE
    experts_differ = args.expert_tensor_parallel_size not in (None, args.tensor_model_parallel_size)
    yield args.num_experts and experts_differ, "--expert-tensor-parallel-size", NATIVE
    remat = (vars(args).get(name) or 1 for name in ("gtp_weight_remat_size", "expert_gtp_weight_remat_size"))
    sharded = max(remat) > 1
    yield sharded, "--tensor-parallel-num-weight-shards", NATIVE
    variant = args.experimental_attention_variant
    yield has_other_attention(args), f"--experimental-attention-variant {variant}", NATIVE
    keeps_fp32_weights = KIMI_DELTA in layer_pattern(vars(args)) and (args.bf16 or args.fp16)
    yield (
        keeps_fp32_weights,
        f"{KIMI_DELTA} in --hybrid-layer-pattern, which keeps some weights in fp32",
        NATIVE,
    )
    yield args.optimizer != "adam", f"--optimizer {args.optimizer}", "Drop --deepspeed"
    yield args.fp8, "--fp8-format", NATIVE
    yield args.fp4, "--fp4-format", NATIVE
    yield uses_cuda_graphs(args), "--cuda-graph-impl", NATIVE
    yield args.rerun_mode == "report_determinism_stats", f"--rerun-mode {args.rerun_mode}", NATIVE
    yield args.loss_scale and not args.fp16, "--loss-scale but no --fp16", "Drop --loss-scale"
    yield args.ckpt_format != "torch_dist", f"--ckpt-format {args.ckpt_format}", "Use torch_dist"
    yield args.non_persistent_ckpt_type == "local", "--non-persistent-ckpt-type local", "Use global"
    # Not every mode of an asynchronous save copies what is on the host before training continues.
    yield args.async_save and offload, "--async-save and offload", EITHER
    for setting in (row for row in ROWS if stage not in row.zero_stages and vars(args).get(row.name)):
        if setting.zero_stages:
            yield True, f"{flag_of(setting.name)} at stage {stage}", "Drop it, or use stage 2"
        else:
            key = setting.zero_key
            yield True, flag_of(setting.name), f"Drop it: the JSON's {key} does that" if key else EITHER
