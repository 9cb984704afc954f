"""List the layouts, and give the flags of the launches that check each one."""

import json
from dataclasses import dataclass
from pathlib import Path

from ..correctness.training import VOCABULARY

STEPS, SAVED_STEP, LENGTH = 6, 3, 64
MICRO_BATCH, MICRO_BATCHES = 2, 2
"""The size and the number of a rank's micro-batches, under plain data parallelism."""
LARGEST_MICRO_BATCH = 32
"""For the run on one rank, which has a whole job's batch to get through."""

# Head and sequence sizes that every fused kernel takes, and enough heads to split across four ranks. The
# weights are large, so that attention is far from uniform and a wrong edit moves the loss.
COMMON = f"""
--num-layers 4 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 8 --kv-channels 16
--group-query-attention --num-query-groups 4 --normalization RMSNorm --swiglu --disable-bias-linear
--position-embedding-type rope --seq-length {LENGTH} --max-position-embeddings {LENGTH} --init-method-std 0.1
--attention-dropout 0 --hidden-dropout 0 --lr 1e-3 --lr-decay-style constant --train-iters {STEPS}
--tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --make-vocab-size-divisible-by 8 --split 100,0,0
--num-workers 0 --eval-iters 0 --eval-interval 1000 --log-interval 1 --disable-jit-fuser
"""
MODELS = {
    "dense": "",
    # Every token goes to every expert, because in bf16 rounding would send some to other experts. The
    # balance loss is off, because it depends on the micro-batch.
    "experts": "--num-experts 4 --moe-router-topk 4 --moe-layer-freq 2 --moe-router-load-balancing-type none "
    "--moe-token-dispatcher-type alltoall",
}
VALUE_FULL = "--dirgeo-site value-full"
JOINT_VALUE_FULL = f"{VALUE_FULL} --dirgeo-scope joint"
EVERY_SITE = "--dirgeo-site value-exclude-self residual-attn residual-mlp --dirgeo-scope joint"
"""The edit with the most to get wrong: a collective in each pass, the log-sum-exp, and the residual sites."""


@dataclass(frozen=True)
class ParallelLayout:
    kind: str
    """One of `LAYOUT_KINDS`."""
    name: str
    flags: str
    edit: str = VALUE_FULL
    ranks_multiple: int = 1
    model: str = "dense"
    zero_stage: int | None = None


def layouts(ranks: int) -> list[ParallelLayout]:
    """Return the layouts. Each splits the model or the sequence among up to four ranks.

    The other ranks split the batch.
    """
    width = 2 if ranks % 4 else 4
    tensor = f"--tensor-model-parallel-size {width} --sequence-parallel"
    pipeline = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    # Small buckets, so that several are in flight at once, as in a large model.
    sharded = (
        "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 20000"
    )
    context = f"--context-parallel-size {width} --cp-comm-type"
    both = f"{context} a2a+p2p --hierarchical-context-parallel-sizes 2 2"
    experts = f"--expert-model-parallel-size {width}"
    return [
        ParallelLayout("tensor", "tensor and sequence parallelism, value-full", tensor, JOINT_VALUE_FULL, 2),
        ParallelLayout("tensor", "tensor and sequence parallelism, the other sites", tensor, EVERY_SITE, 2),
        ParallelLayout("pipeline", "interleaved pipeline", pipeline, VALUE_FULL, 2),
        ParallelLayout("optimizer", "distributed optimizer with overlaps", sharded),
        *(
            ParallelLayout(
                "context", f"context parallelism, {exchange}", f"{context} {exchange}", EVERY_SITE, 2
            )
            for exchange in ("p2p", "a2a", "all_gather")
        ),
        ParallelLayout("context", "context parallelism, a2a+p2p", both, EVERY_SITE, 4),
        ParallelLayout("experts", "expert parallelism", experts, EVERY_SITE, 2, model="experts"),
        *(ParallelLayout("zero", f"ZeRO {stage}", "--deepspeed", zero_stage=stage) for stage in (1, 2, 3)),
    ]


def batch_size(ranks: int) -> int:
    return ranks * MICRO_BATCH * MICRO_BATCHES


def batch_flags(ranks: int, on_one_rank: bool) -> str:
    batch = batch_size(ranks)
    divisors = (size for size in range(LARGEST_MICRO_BATCH, 0, -1) if batch % size == 0)
    return f"--global-batch-size {batch} --micro-batch-size {next(divisors) if on_one_rank else MICRO_BATCH}"


def write_zero_settings(path: Path, stage: int) -> None:
    """Write a DeepSpeed config. Buckets are small and few parameters stay gathered, as in a large model."""
    partitioning = {"stage": stage, "reduce_bucket_size": 20000, "stage3_param_persistence_threshold": 100}
    path.write_text(json.dumps({"zero_optimization": partitioning}))
