"""Check the user's DeepSpeed JSON against Megatron's flags, and make the engine's settings from it."""

import math
from argparse import Namespace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from megatron.core.optimizer import OptimizerConfig

from ...errors import Refusal
from ...settings.foreign import RECOMPUTE
from ...settings.setting import flag_of
from .config_file import ConfigFile, nested

ZERO = "zero_optimization"
CHECKED = "dirgeo_zero_state_is_checked"
"""An argument that marks the checkpoints whose state was checked as it was saved. See `masters`."""

# Keys that are passed to DeepSpeed unchanged. None of them changes the result.
PASSED = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "timers"),
    *("comms_logger", "tensorboard", "wandb", "csv_monitor"),
    "zero_force_ds_cpu_optimizer",
)
# The same, inside "zero_optimization". Each is tested for its step and its saved state.
TUNING = (
    *("contiguous_gradients", "reduce_scatter", "reduce_bucket_size", "use_multi_rank_bucket_allreduce"),
    *("allgather_partitions", "allgather_bucket_size", "allgather_sequential", "overlap_comm"),
    *(
        "round_robin_gradients",
        "parameter_alignment",
        "retain_gpu_grad_partition_until_step",
        "sub_group_size",
    ),
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance"),
    *("use_all_reduce_for_fetch_params", "ignore_unused_parameters", "memory_efficient_linear"),
    *("log_trace_cache_warnings", "enable_sanity_checks"),
    *(f"offload_{part}.{name}" for part in ("optimizer", "param") for name in ("device", "pin_memory")),
)
# These tune parts of DeepSpeed that do not run: its pipeline, checkpoints, NVMe access and plain all-reduce.
UNUSED = (
    *("pipeline", "checkpoint", "aio", "prescale_gradients", "gradient_predivide_factor"),
    *("zero_allow_untested_optimizer", "bf16.immediate_grad_update"),
    "activation_checkpointing.number_checkpoints",
)
ALTERNATIVES = {
    "scheduler": "Use --lr, --lr-decay-style and --lr-warmup-iters",
    "activation_checkpointing": f"Use {RECOMPUTE} 1",
    "flops_profiler": "Use --log-throughput",
    "amp": "Use --fp16 or --bf16",
    "torch_autocast": "Use --fp16 or --bf16",
    "tensor_parallel": "Use --tensor-model-parallel-size",
    "sequence_parallel_size": "Use --sequence-parallel",
}
UNUSED_IN_ZERO = (
    *("load_from_fp32_weights", "elastic_checkpoint", "pipeline_loading_checkpoint", "legacy_stage1"),
    *(
        "gather_16bit_weights_on_model_save",
        "gather_fp16_weights_on_model_save",
        "cpu_offload_use_pin_memory",
    ),
    *(f"offload_param.{name}" for name in ("nvme_path", "buffer_count", "buffer_size", "max_in_cpu")),
    *(f"offload_optimizer.{name}" for name in ("nvme_path", "buffer_count", "fast_init")),
    *("offload_optimizer.pipeline_read", "offload_optimizer.pipeline_write"),
)
# Settings of ZeRO itself -> the only value that keeps training exact and lets dirgeo access the state.
FIXED = {
    "compute_grad_norm": True,
    "override_module_apply": True,
    "zero_hpz_partition_size": 1,
    "zero_quantized_weights": False,
    "zero_quantized_nontrainable_weights": False,
    "zero_quantized_gradients": False,
    "offload_optimizer.ratio": 1,
    "offload_optimizer.super_offload": False,
}
# These are compared with arguments that Megatron's validation derives.
DERIVED = (
    *("train_batch_size", "gradient_accumulation_steps"),
    *("data_types.grad_accum_dtype", "communication_data_type"),
)
DTYPES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "bfp16": "bf16", "float16": "fp16"}


class EnginePlan(NamedTuple):
    stage: int
    """The ZeRO stage, or 0 if Megatron's own optimizer trains."""
    config: dict[str, Any]
    """What DeepSpeed is given."""
    arguments: dict[str, Any]
    """The values that Megatron's arguments must have under the engine."""
    refusals: list[Refusal]

    @property
    def offloaded(self) -> list[str]:
        return [part for part in ("optimizer", "param") if self.stage and is_offloaded(self.config, part)]


def read_engine(args: Namespace, is_validated: bool = True) -> EnginePlan:
    """Check the JSON against the arguments. Without Megatron's validation, some keys cannot be compared."""
    if not (args.deepspeed and args.deepspeed_config):
        return EnginePlan(0, {}, {}, [])
    file = ConfigFile(Path(args.deepspeed_config))
    if not is_validated:
        for key in DERIVED:
            file.take(key)
    stage = _stage(file, args)
    _check_batch(file, args)
    _check_optimizer(file, args)
    arguments = _loss_scaling(file, args)
    settings = _precision(file, args)
    for section in PASSED:
        settings |= file.take_section(section)
    zero = file.take_section(ZERO)
    _refuse_the_rest(file)
    if stage:
        settings |= _checked_zero(file, zero | {f"{ZERO}.stage": stage})
        arguments[CHECKED] = True
        arguments["gradient_accumulation_fusion"] = False  # it writes to buffers of Megatron's own wrapper
        if args.rerun_mode == "validate_results":  # ZeRO would add a rerun's gradients to the first run's
            arguments["rerun_mode"] = "disabled"
    config: dict[str, Any] = nested(settings) | {
        "train_micro_batch_size_per_gpu": args.micro_batch_size,
        "gradient_clipping": args.clip_grad,
        # Megatron's schedule divides the loss by the number of micro-batches, and says when to step.
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
    }
    return EnginePlan(stage, config, arguments, file.refusals)


def plan_engine(args: Namespace) -> tuple[dict[str, Any] | None, list[str]]:
    """Set the arguments that the engine needs. Return its settings (None without ZeRO) and the notes."""
    plan = read_engine(args)
    vars(args).update(plan.arguments)
    if not plan.stage:
        return None, [
            "engine: Megatron's own, since ZeRO stage 0 partitions nothing"
        ] if args.deepspeed else []
    details = "".join(f", {part} offload" for part in plan.offloaded)
    accumulation = plan.config["data_types"]["grad_accum_dtype"]
    return plan.config, [f"engine: DeepSpeed ZeRO-{plan.stage}{details}, gradients summed in {accumulation}"]


def zero_stage(args: Namespace) -> int:
    return read_engine(args).stage


def is_offloaded(config: dict[str, Any], part: str) -> bool:
    return config[ZERO].get(f"offload_{part}", {}).get("device") == "cpu"


def _stage(file: ConfigFile, args: Namespace) -> int:
    key = f"{ZERO}.stage"
    if file.take(ZERO):
        file.refuse(ZERO, "must be an object", 'Write it as {"stage": 1}')
    if args.zero_stage is not None:
        file.agree(key, args.zero_stage, "--zero-stage")
        return args.zero_stage
    stage = file.take(key, 0)
    if stage not in range(4):
        file.refuse(key, f"is {stage!r}", "Write 0, 1, 2 or 3")
        return 0
    return int(stage)


def _check_batch(file: ConfigFile, args: Namespace) -> None:
    file.agree("train_batch_size", args.global_batch_size, "--global-batch-size")
    file.agree("train_micro_batch_size_per_gpu", args.micro_batch_size, "--micro-batch-size")
    if "gradient_accumulation_steps" in file.rest:
        file.agree(
            "gradient_accumulation_steps",
            args.global_batch_size // (args.micro_batch_size * args.data_parallel_size),
            f"--global-batch-size, at a data-parallel size of {args.data_parallel_size},",
        )
    file.agree("gradient_clipping", args.clip_grad, "--clip-grad")


def _check_optimizer(file: ConfigFile, args: Namespace) -> None:
    if str(kind := file.take("optimizer.type", "adamw")).lower() not in ("adam", "adamw", "fusedadam"):
        file.refuse("optimizer.type", f'is "{kind}", and the engine runs AdamW', 'Remove "optimizer"')
    file.agree("optimizer.params.lr", args.lr, "--lr")
    file.agree("optimizer.params.betas", [args.adam_beta1, args.adam_beta2], "--adam-beta1 with --adam-beta2")
    file.agree("optimizer.params.eps", args.adam_eps, "--adam-eps")
    file.agree("optimizer.params.weight_decay", args.weight_decay, "--weight-decay")
    file.agree("optimizer.params.adam_w_mode", True, "Megatron's AdamW")
    file.agree("optimizer.params.bias_correction", True, "Megatron's AdamW")
    file.take("optimizer.params.torch_adam")


def _loss_scaling(file: ConfigFile, args: Namespace) -> dict[str, Any]:
    """Take each loss scaling setting from the JSON, unless its flag is given.

    Users of Megatron-DeepSpeed keep these settings only in the JSON.
    """
    adopted: dict[str, Any] = {}
    arguments = {name: name for name in ("loss_scale", "loss_scale_window", "hysteresis", "min_loss_scale")}
    for name, argument in (arguments | {"initial_scale_power": "initial_loss_scale"}).items():
        key, flag, power = f"fp16.{name}", getattr(args, argument), name == "initial_scale_power"
        if not args.fp16 or key not in file.rest:
            file.take(key)
        elif flag != getattr(OptimizerConfig, argument):
            file.agree(key, math.log2(flag) if power else flag, flag_of(argument))
        elif not isinstance(value := file.take(key), int | float) or value < 0:
            file.refuse(key, f"is {value!r}", "Write a number that is not negative")
        elif power or value:  # a loss_scale of 0 means dynamic, as does no flag
            adopted[argument] = 2.0**value if power else value
    return adopted


def _precision(file: ConfigFile, args: Namespace) -> dict[str, Any]:
    file.agree("fp16.enabled", args.fp16, "--fp16" if args.fp16 else "the lack of --fp16")
    for key in ("bf16.enabled", "bfloat16.enabled"):
        file.agree(key, args.bf16, "--bf16" if args.bf16 else "the lack of --bf16")
    half = "bf16" if args.bf16 else "fp16" if args.fp16 else None
    summed = half if half and not args.accumulate_allreduce_grads_in_fp32 else "fp32"
    source = {
        "bf16": "--grad-reduce-in-bf16",
        "fp16": "the lack of --accumulate-allreduce-grads-in-fp32",
        "fp32": "the lack of --grad-reduce-in-bf16" if args.bf16 else "the precision",
    }[summed]
    keys = "data_types.grad_accum_dtype", "communication_data_type"
    for key in keys:
        if key in file.rest:
            name = str(file.rest[key]).removeprefix("torch.")
            file.rest[key] = DTYPES.get(name, name)
        file.agree(key, summed, source)
    # The scale is fixed as far as DeepSpeed knows: Megatron's scaler sets it before every step.
    precision = {"fp16.enabled": args.fp16, "fp16.loss_scale": 1, "bf16.enabled": args.bf16}
    return precision | dict.fromkeys(keys, summed)


def _refuse_the_rest(file: ConfigFile) -> None:
    """Refuse the remaining keys.

    DeepSpeed ignores unknown keys, so a misspelt "zero_optimization" would silently mean stage 0.
    """
    switched_off = [key for key, value in file.rest.items() if key.endswith(".enabled") and not value]
    for section in (*UNUSED, *(key.removesuffix(".enabled") for key in switched_off)):
        file.take_section(section)
    # The 16-bit sections are switched by the flags, and are often there for both precisions.
    keys = [key for key, value in file.rest.items() if value]
    halves = ("fp16", "bf16", "bfloat16")
    for key in dict.fromkeys(k if k.startswith(halves) else k.partition(".")[0] for k in keys):
        known = (ZERO, "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping", *PASSED)
        if close := [name for name in get_close_matches(key, known, 1, 0.8) if name != key]:
            file.refuse(key, "is not a DeepSpeed key", f'Write "{close[0]}"')
        else:
            alternative = f". {ALTERNATIVES[key]}" if key in ALTERNATIVES else ""
            file.refuse(key, "is not supported", f"Remove it{alternative}")


def _checked_zero(file: ConfigFile, zero: dict[str, Any]) -> dict[str, Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from pydantic import ValidationError

    for old, part in (("cpu_offload", "optimizer"), ("cpu_offload_param", "param")):
        if zero.pop(f"{ZERO}.{old}", False):
            zero[f"{ZERO}.offload_{part}.device"] = "cpu"
    for name, value in FIXED.items():
        if zero.pop(f"{ZERO}.{name}", value) != value:
            file.refuse(f"{ZERO}.{name}", "is not supported", "Remove it")
    for key, value in list(zero.items()):
        name = key.removeprefix(f"{ZERO}.").removeprefix("stage3_")
        if value == "nvme":
            file.refuse(key, 'is "nvme", and a checkpoint cannot be saved from NVMe', 'Write "cpu"')
        elif name not in ("stage", *TUNING):
            del zero[key]
            if name not in UNUSED_IN_ZERO:
                close = get_close_matches(name, TUNING, 1, 0.8)
                file.refuse(key, "is not supported", f'Write "{close[0]}"' if close else "Remove it")
    stage = zero[f"{ZERO}.stage"]
    if stage == 1:
        zero[f"{ZERO}.overlap_comm"] = False  # it reduces once per step, after the last backward
    if stage < 3:
        zero = {key: value for key, value in zero.items() if not key.startswith(f"{ZERO}.offload_param")}
    try:
        DeepSpeedZeroConfig(**nested(zero)[ZERO])
    except ValidationError as error:
        for problem in error.errors():
            key = ".".join(map(str, (ZERO, *problem["loc"])))
            file.refuse(key, f"is refused by DeepSpeed: {problem['msg']}", "Correct it or remove it")
    return zero
