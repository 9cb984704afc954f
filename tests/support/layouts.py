"""The flags and the comparisons that the tests of layouts and of the engine share."""

import json
import re
from functools import cache

from tests.support.training import Trainer

TP = "--tensor-model-parallel-size 2"
SP = f"{TP} --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PP} --num-layers-per-virtual-pipeline-stage 1"
# Experts split by tensor as well need an uneven all-gather, which gloo lacks.
EP = "--expert-tensor-parallel-size 1 --expert-model-parallel-size 2"
DISTRIBUTED = "--use-distributed-optimizer"
FULL_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SELECTIVE_RECOMPUTE = "--recompute-granularity selective"
# Half the passes and collectives of the usual four, for layouts with no data parallelism.
TWO_MICRO_BATCHES = "--micro-batch-size 4"

# The edit with the most to get wrong: a collective each way, the diagonal, and both residual sites.
EVERYTHING = "--dirgeo-site value-exclude-self residual-attn residual-mlp --dirgeo-scope joint"

DELTA_NET_SIZES = (
    "--swiglu --normalization RMSNorm --disable-bias-linear --linear-key-head-dim 8 "
    "--linear-value-head-dim 6 --linear-num-key-heads 2 --linear-num-value-heads 4"
)
MODELS = {
    "GPT": "",
    "Llama": "--swiglu --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights "
    "--qk-layernorm",
    "four layers": "--num-layers 4",
    "one KV head": "--num-query-groups 1",
    "MoE": "--num-experts 4 --moe-router-topk 2 --moe-aux-loss-coeff 0.1 --moe-layer-freq 2 "
    "--moe-token-dispatcher-type alltoall --disable-bias-linear --swiglu --ffn-hidden-size 32",
    "GPT-2": "--num-query-groups 4 --position-embedding-type learned_absolute",
    "latent": "--multi-latent-attention --num-query-groups 4 --q-lora-rank 16 --kv-lora-rank 16 "
    "--qk-head-dim 8 --qk-pos-emb-head-dim 8 --v-head-dim 8 --rope-type rope --no-rope-fusion",
    "delta net": f"{DELTA_NET_SIZES} --num-layers 4 --experimental-attention-variant gdn "
    "--linear-attention-freq 2",
    "pattern": f"{DELTA_NET_SIZES} --num-layers 8 --hybrid-layer-pattern G-*-G-*-",
    "MTP": "--mtp-num-layers 1",
    "untied MTP": "--mtp-num-layers 1 --untie-embeddings-and-output-weights",
}
MODELS["biased MoE"] = (
    f"{MODELS['MoE']} --moe-router-enable-expert-bias --moe-router-score-function sigmoid "
    "--moe-router-bias-update-rate 0.05"
)


def zero(stage, offload=(), **settings):
    """The engine's JSON. Buckets are small and few parameters stay gathered, as in a large model."""
    partitioning = {"stage": stage, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 40}
    partitioning |= {f"offload_{part}": {"device": "cpu"} for part in offload}
    return {"zero_optimization": partitioning | settings, "zero_force_ds_cpu_optimizer": False}


class EngineTrainer(Trainer):
    """Two layers. Among the flags, a dict stands for `--deepspeed` with that JSON."""

    def arguments(self, *flags):
        words = ["--num-layers 2"]
        for flag in flags:
            if isinstance(flag, dict):
                path = self.folder / f"deepspeed-{self.launches}.json"
                path.write_text(json.dumps(flag))
                words += ["--deepspeed --deepspeed_config", path]
            else:
                words.append(flag)
        return super().arguments(*words)


class FromOneCheckpoint:
    """Ten steps from the same weights, whatever the layout. Runs on one rank are made once."""

    def __init__(self, train):
        self.train = train
        self.weights, self.one_rank = cache(self._weights), cache(self)

    def _weights(self, model):
        folder = self.train.folder / f"weights of {model}"
        self.train(MODELS[model], "--dirgeo-site none --train-iters 1 --save-interval 1 --save", folder)
        return folder

    def __call__(self, model, *flags, **options):
        start = "--train-iters 10 --dirgeo-log-interval 5 --finetune --load", self.weights(model)
        names = re.findall(r"(?<!\S)--(?!dirgeo)([\w-]+)", " ".join(x for x in flags if isinstance(x, str)))
        declared = ["--dirgeo-change", *names] if names else []
        return self.train(MODELS[model], *start, *flags, *declared, **options)


def differences(result, reference):
    """The worst over all steps: of the loss, and relatively of the gradient norm and of telemetry."""
    ours, theirs = (
        {(tag, step): value for tag, curve in run.geometry.items() for step, value in curve.items()}
        for run in (result, reference)
    )
    assert ours.keys() == theirs.keys()
    return (
        max(abs(a - b) for a, b in zip(result.losses, reference.losses, strict=True)),
        max(abs(a / b - 1) for a, b in zip(result.grad_norms, reference.grad_norms, strict=True)),
        max(abs(ours[key] / theirs[key] - 1) for key in theirs),
    )


def weights_by_place(context):
    """For `inspect`: this rank's weights, by where they lie in the whole model."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
    from megatron.core.utils import unwrap_model

    state = dict(enumerate(chunk.sharded_state_dict() for chunk in unwrap_model(context.model)))
    apply_factories(state)
    return {
        (piece.key, piece.global_offset): piece.data.detach().float().numpy().tobytes()
        for piece in nested_values(state)
        if isinstance(piece, ShardedTensor)
    }


def assert_copies_identical(ranks):
    first = {}
    for weights in ranks:
        for place, data in weights.items():
            assert first.setdefault(place, data) == data, f"the ranks' copies of {place} differ"


def stored_tensors(folder):
    """A checkpoint's tensors, as plain torch reads them."""
    import torch
    import torch.distributed.checkpoint as dcp

    reader = dcp.FileSystemReader(folder)
    tensors = {
        key: torch.full(stored.size, torch.nan, dtype=stored.properties.dtype)
        for key, stored in reader.read_metadata().state_dict_metadata.items()
        if isinstance(stored, dcp.TensorStorageMetadata)
    }
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors
