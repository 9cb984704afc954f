"""List the flags of Megatron-DeepSpeed and of older Megatron, and what becomes of each.

A key is a flag, or a flag with one value. `scripts/generate_docs.py` writes the docs' table from these.
"""

RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"


def _each(flags: str, text: str) -> dict[str, str]:
    return dict.fromkeys(flags.split(), text)


TRANSLATED = {
    "--num-key-value-heads": "--group-query-attention --num-query-groups",
    "--position-embedding-type rotary": "--position-embedding-type rope",
    "--position-embedding-type absolute": "--position-embedding-type learned_absolute",
    "--rope-theta": "--rotary-base",
    "--layernorm-epsilon": "--norm-epsilon",
    "--pad-vocab-size-to": "--padded-vocab-size",
    "--tokenizer-type HFTokenizer": "--tokenizer-type HuggingFaceTokenizer",
    "--tokenizer-type PretrainedFromHF": "--tokenizer-type HuggingFaceTokenizer",
    "--tokenizer-name-or-path": "--tokenizer-model",
    "--batch-size": "--micro-batch-size",
    "--warmup": "--lr-warmup-fraction",
    "--model-parallel-size": "--tensor-model-parallel-size",
    "--checkpoint-activations": f"{RECOMPUTE} 1",
    "--checkpoint-num-layers": "--recompute-num-layers",
    "--distribute-checkpointed-activations": "--distribute-saved-activations",
    "--override-lr-scheduler": "--override-opt-param-scheduler",
    "--use-checkpoint-lr-scheduler": "--use-checkpoint-opt-param-scheduler",
    "--moe-expert-parallel-size": "--expert-model-parallel-size",
}
"""A foreign flag -> its exact equivalent here. If the key has no value, the user's values are appended."""

NEEDLESS = {
    "--data-impl mmap": "that is the only format",
    "--data-impl infer": "mmap is the only format",
    "--no-query-key-layer-scaling": "it is off unless --apply-query-key-layer-scaling is given",
    **_each("--no-pipeline-parallel --pp-partition-method", "Megatron's pipeline flags alone decide"),
    "--ds-sequence-parallel-size 1": "a size of 1 does not split the sequence",
    "--deepspeed-activation-checkpointing": "--recompute-granularity alone decides",
    **_each(
        "--contigious-checkpointing --synchronize-each-layer --profile-backward",
        "Megatron does the recomputing",
    ),
    "--universal-checkpoint": "every checkpoint loads under any layout",
    **_each(
        """--zero-reduce-scatter --zero-contigious-gradients --zero-reduce-bucket-size
        --zero-allgather-bucket-size --use-pin-memory""",
        "the JSON decides",
    ),
    **_each(
        """--use-flash-attn-v1 --use-flash-attn-v2 --use-flash-attn-triton --use-flash-attn-builder""",
        "--attention-backend alone decides",
    ),
    **_each(
        """--DDP-impl --no-contiguous-buffers-in-local-ddp --use-contiguous-buffers-in-ddp
        --no-async-tensor-model-parallel-allreduce --no-scatter-gather-tensors-in-pipeline --mmap-warmup
        --disable-mem-efficient-ln --abort-on-unmet-fused-kernel-constraints --valid-num-workers""",
        "it tuned code that Megatron no longer has, and changed no result",
    ),
    **_each("--log-batch-size-to-tensorboard --log-learning-rate-to-tensorboard", "that is always logged"),
    **_each("--log-optimizer-states-to-tensorboard --log-level --log-level-replica", "there is no such log"),
}
"""A flag that is accepted and ignored -> why nothing is lost by ignoring it."""

REPLACED = {
    "--partition-activations": f"Use {RECOMPUTE} 1 --distribute-saved-activations",
    "--checkpoint-in-cpu": "Use --cpu-offloading-num-layers",
    "--cpu-optimizer": 'Use "offload_optimizer": {"device": "cpu"} under "zero_optimization"',
    "--cpu_torch_adam": 'Use "zero_force_ds_cpu_optimizer": false',
    "--remote-device": 'Use "offload_param": {"device": "cpu"} under "zero_optimization"',
    "--ds-sequence-parallel-size": "Use --context-parallel-size, without --deepspeed",
    "--data-impl": "Drop it, and write the data in the mmap format with `dirgeo preprocess`",
    "--train-tokens": "Use --train-samples, with the tokens divided by --seq-length",
    "--lr-decay-tokens": "Use --lr-decay-samples, with the tokens divided by --seq-length",
    "--lr-warmup-tokens": "Use --lr-warmup-samples, with the tokens divided by --seq-length",
    "--no-load-lr-state": "Use --override-opt-param-scheduler, or --finetune",
    "--load-tag": "Use --ckpt-step",
    "--kill-switch-path": "Use --exit-signal-handler, and send the job SIGTERM",
    **{
        f"--{split}-weighted-split-paths{end}": f"Use --{split}-data-path, or --per-split-data-args-path"
        for split in ("train", "valid", "test")
        for end in ("", "-path")
    },
    "--position-embedding-type alibi": "Megatron has no ALiBi. Choose rope",
    "--embed-layernorm": "Megatron has no norm after the embedding. Drop it",
    "--glu-activation": "Use --swiglu or --quick-geglu, and pass --ffn-hidden-size: its default differs",
    "--use-legacy-models": "Megatron has removed its legacy model. Drop the flag",
    # DeepSpeed's experts route, drop and weigh tokens in their own way, so no translation would be exact.
    "--topk": "Use --moe-router-topk",
    "--expert-interval": "Use --moe-layer-freq",
    "--moe-loss-coeff": "Use --moe-aux-loss-coeff",
    **_each(
        "--moe-train-capacity-factor --moe-eval-capacity-factor --moe-min-capacity",
        "Use --moe-expert-capacity-factor, or drop it to keep every token",
    ),
    "--disable-moe-token-dropping": "Drop it: Megatron keeps every token by default",
    "--create-moe-param-group": "Drop it: Megatron groups the experts' parameters itself",
    "--enable-expert-tensor-parallelism": "Use --expert-tensor-parallel-size",
    "--mlp-type": "Drop it. For a residual MLP, use --moe-shared-expert-intermediate-size",
    **_each(
        """--random-ltd --data-efficiency-curriculum-learning --compression-training --mos --kd
        --ds-inference --ds-sequence-parallel-fpdt""",
        "Megatron-Core has no equivalent. Drop the flag",
    ),
}
"""A flag that is refused -> the remedy."""
