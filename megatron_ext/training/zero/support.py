"""What the engine cannot do, each with the way to have it."""

from argparse import Namespace
from collections.abc import Iterator

from ...geometry.errors import DirgeoError

NATIVE = "Drop --deepspeed and pass --use-distributed-optimizer, which is Megatron's own ZeRO-1"
EITHER = "Drop one of the two"

# Megatron's own ways of doing the engine's job -> the JSON's.
OWN_SHARDING = {
    "use_distributed_optimizer": '"stage": 1',
    "use_torch_fsdp2": '"stage": 3',
    "use_megatron_fsdp": '"stage": 3',
    "overlap_grad_reduce": '"overlap_comm"',
    "optimizer_cpu_offload": '"offload_optimizer"',
}
# These live in Megatron's optimizer or gradient buffers, or call layers without passing ZeRO's hooks.
NATIVE_ONLY = (
    "log_num_zeros_in_grad",
    "tensor_metrics",
    "save_wgrads_interval",
    "embedding_min_norm",
    "mtp_detach_heads",
    "qk_clip",
    "experimental_attention_variant",
    "optimizer_cuda_graph",
    "delay_wgrad_compute",
    "overlap_dispatch_backward_with_experts_wgrad",
    "overlap_moe_expert_parallel_comm",
    "init_model_with_meta_device",
    "load_main_params_from_ckpt",
    "moe_use_upcycling",
    "freeze_all_layers",
    "ckpt_convert_format",
    "inprocess_restart",
)
WHOLE_WEIGHTS = (
    "log_params_norm",
    "save_params_interval",
    "check_weight_hash_across_dp_replicas_interval",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
)


def check_engine_supports(args: Namespace, stage: int, offload: bool) -> None:
    if conflicts := [
        f"--deepspeed cannot run with {flag}. {remedy}."
        for broken, flag, remedy in _rules(args, stage, offload)
        if broken
    ]:
        raise DirgeoError("\n".join(conflicts))


def _rules(args: Namespace, stage: int, offload: bool) -> Iterator[tuple[object, str, str]]:
    for name in ("pipeline_model_parallel_size", "context_parallel_size", "expert_model_parallel_size"):
        yield getattr(args, name) > 1, f"{_flag(name)} {getattr(args, name)}", NATIVE
    yield args.dynamic_context_parallel, "--dynamic-context-parallel", NATIVE
    experts_differ = args.expert_tensor_parallel_size not in (None, args.tensor_model_parallel_size)
    yield args.num_experts and experts_differ, "--expert-tensor-parallel-size", NATIVE
    sharded = max(args.gtp_weight_remat_size, args.expert_gtp_weight_remat_size) > 1
    yield sharded, "--tensor-parallel-num-weight-shards", NATIVE
    yield args.optimizer != "adam", f"--optimizer {args.optimizer}", "Drop --deepspeed"
    yield args.fp8, "--fp8-format", NATIVE
    yield args.fp4, "--fp4-format", NATIVE
    yield args.cuda_graph_impl != "none", "--cuda-graph-impl", NATIVE
    yield args.rerun_mode == "report_determinism_stats", f"--rerun-mode {args.rerun_mode}", NATIVE
    yield args.loss_scale and not args.fp16, "--loss-scale but no --fp16", "Drop --loss-scale"
    yield args.ckpt_format != "torch_dist", f"--ckpt-format {args.ckpt_format}", "Use torch_dist"
    yield args.non_persistent_ckpt_type == "local", "--non-persistent-ckpt-type local", "Use global"
    # Not every mode of an asynchronous save copies what is on the host before training goes on.
    yield args.async_save and offload, "--async-save and offload", EITHER
    for name, key in OWN_SHARDING.items():
        yield getattr(args, name), _flag(name), f"Drop it: the JSON's {key} does that"
    for name in NATIVE_ONLY:
        yield getattr(args, name), _flag(name), EITHER
    for name in WHOLE_WEIGHTS:
        yield stage == 3 and getattr(args, name), f"{_flag(name)} at stage 3", "Drop it, or use stage 2"


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
