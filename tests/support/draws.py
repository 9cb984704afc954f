"""Draw a model, its losses, a layout and an engine, and compare that run with one plain rank's."""

import random
import re
import shutil
from dataclasses import dataclass, field

from tests.support.layouts import DELTA_NET_SIZES, FULL_RECOMPUTE, MODELS, stored_tensors, zero
from tests.support.on_te.releases import CI_RELEASE
from tests.support.races import ONE_BUCKET_EACH, poison_until_awaited

LIMIT = 1e-5
# With a small epsilon, Adam would turn the rounding of a gradient near 0 into a whole step.
RUN = "--train-iters 4 --save-interval 2 --adam-eps 1e-2 --adam-beta1 0.5 --lr 1e-2 --padded-vocab-size 128"
EXPERTS = "--num-experts 4 --moe-router-topk 2 --disable-bias-linear --swiglu --ffn-hidden-size 32"

# A value other than DeepSpeed's default for each key that the launch hands on, and for one that it does not.
ZERO_KEYS = {
    "contiguous_gradients": False,
    "reduce_scatter": False,
    "reduce_bucket_size": 700,
    "use_multi_rank_bucket_allreduce": False,
    "allgather_partitions": False,
    "allgather_bucket_size": 300,
    "allgather_sequential": True,
    "overlap_comm": True,
    "round_robin_gradients": True,
    "parameter_alignment": True,
    "retain_gpu_grad_partition_until_step": True,
    "sub_group_size": 3000,
    "prefetch_bucket_size": 0,
    "param_persistence_threshold": 2000,
    "model_persistence_threshold": 100,
    "max_live_parameters": 1000,
    "max_reuse_distance": 0,
    "module_granularity_threshold": 5000,  # refused: the backward pass fails with it
    "use_all_reduce_for_fetch_params": True,
    "ignore_unused_parameters": False,
    "memory_efficient_linear": False,
    "log_trace_cache_warnings": True,
    "enable_sanity_checks": True,
    **{f"offload_{part}.device": "cpu" for part in ("optimizer", "param")},
    **{f"offload_{part}.pin_memory": False for part in ("optimizer", "param")},
}


def engine_with(stage, keys):
    from megatron_ext.training.zero.config_file import nested

    engine = zero(stage, **nested({key: ZERO_KEYS[key] for key in keys}))
    if "param_persistence_threshold" in keys:  # or it would be there under both its names
        del engine["zero_optimization"]["stage3_param_persistence_threshold"]
    return engine


@dataclass
class Case:
    model: str = ""
    losses: str = ""
    layout: list = field(default_factory=list)
    ranks: int = 2
    micro_batch: int = 2
    whole_micro_batch: int = 8
    """The reference takes the batch in one piece, unless a loss is by its definition per micro-batch."""
    te: str | None = None


def draw(seed):
    chance = random.Random(seed)

    def some(*choices, share=0.3):
        return " ".join(choice for choice in choices if chance.random() < share)

    has_experts, is_pattern = chance.random() < 0.5, chance.random() < 0.25
    mixer = chance.choice(["attention"] * 3 + ["delta net", "latent"][: 2 - is_pattern])
    predicts = not is_pattern and chance.random() < 0.3
    case = Case(te=CI_RELEASE if chance.random() < 0.2 else None, micro_batch=chance.choice([1, 2]))

    model = [chance.choice(["--num-layers 4", "--num-layers 4 --swiglu --normalization RMSNorm"])]
    if mixer == "latent":
        model += [MODELS["latent"], some("--qk-layernorm")]
    elif mixer == "delta net":
        model += [DELTA_NET_SIZES if is_pattern else MODELS["delta net"], "--gdn-kernel-backend torch"]
    else:
        model += [some("--qk-layernorm", "--num-query-groups 1", "--attention-output-gate", share=0.25)]
        model += [some("--window-size 5,0", "--softmax-type learnable", "--apply-layernorm-1p", share=0.15)]
        model += [some("--position-embedding-type learned_absolute", share=0.15) * (not predicts)]
    model += [some("--untie-embeddings-and-output-weights", share=0.9 if predicts else 0.4)]
    model += [f"--mtp-num-layers {chance.choice([1, 2])} --mtp-loss-scaling-factor 1"] * predicts
    if has_experts:
        model += [EXPERTS, "" if is_pattern else some("--moe-layer-freq 2")]
        model += [some("--moe-router-enable-expert-bias --moe-router-score-function sigmoid")]
        shared = some("--moe-shared-expert-intermediate-size 16", share=0.4)
        model += [shared, shared and some("--moe-shared-expert-gate", share=0.6)]
    halves = ("G-" if mixer == "delta net" else "*-", "*E" if has_experts else "*-")
    model += [f"--hybrid-layer-pattern {''.join(halves)}"] * is_pattern
    case.model = " ".join(model)

    tensor, pipeline, data = chance.choice(
        [(1, 1, 2)] * 6 + [(2, 1, 1), (1, 2, 1)] * 2 + [(1, 1, 1), (2, 1, 2), (1, 2, 2), (2, 2, 1), (1, 1, 4)]
    )
    case.ranks = tensor * pipeline * data
    sites = ["none", "value-full", "value-full residual-attn residual-mlp", "residual-mlp"]
    site = chance.choice(sites if case.te else [*sites, "value-exclude-self"])
    losses = [f"--dirgeo-site {site}", some("--dirgeo-scope joint") if "value" in site else ""]
    losses += [
        some("--eod-mask-loss", "--calculate-per-token-loss", "--clip-grad 0", "--null-tokenizer-pad-id 7")
    ]
    losses += [some("--dataloader-inter-document-masking") if mixer != "delta net" else ""]
    if has_experts:
        kind = chance.choice(["aux_loss", "seq_aux_loss", "global_aux_loss"])
        losses += [f"--moe-router-load-balancing-type {kind} --moe-aux-loss-coeff 1"]
        losses += [some("--moe-z-loss-coeff 0.1", share=0.5)]
        # aux_loss counts the experts' tokens in each micro-batch. global_aux_loss counts them on all ranks,
        # over the step's micro-batches so far, since a backward pass cannot wait for the later ones.
        together = {"aux_loss": case.micro_batch, "global_aux_loss": case.micro_batch * data}
        case.whole_micro_batch = together.get(kind, 8)
    case.losses = " ".join(losses)

    layout = [f"--tensor-model-parallel-size {tensor} --pipeline-model-parallel-size {pipeline}"]
    layout += ["--sequence-parallel"] * (tensor > 1 and (has_experts or chance.random() < 0.6))
    if pipeline > 1 and is_pattern:
        layout += [f"--hybrid-layer-pattern {'|'.join(halves)}"]
    elif pipeline > 1:
        layout += [some("--num-layers-per-virtual-pipeline-stage 1")]
    layout += [chance.choice(["", "", FULL_RECOMPUTE, "--recompute-granularity selective"])]
    stage = chance.choice([0, 0, 1, 2, 3] if pipeline == 1 or chance.random() < 0.1 else [0])
    if has_experts:
        layout += ["--moe-token-dispatcher-type alltoall", shared and some("--moe-shared-expert-overlap")]
        if not stage and tensor * data > 1:
            layout += ["--expert-tensor-parallel-size 1", some("--expert-model-parallel-size 2", share=0.6)]
    if stage:
        layout += [engine_with(stage, chance.sample(list(ZERO_KEYS), chance.randint(0, 6)))]
    elif data > 1:
        layout += [chance.choice(["", "--overlap-grad-reduce", ONE_BUCKET_EACH, ONE_BUCKET_EACH])]
    case.layout = [flag for flag in layout if flag]
    return case


class Comparisons:
    """Cases that share a model and its losses share their reference too."""

    def __init__(self, train):
        self.train, self.references = train, {}

    def folder(self):
        return self.train.folder / f"saved-{self.train.launches}"

    def reference(self, case):
        key = case.model, case.losses, case.whole_micro_batch, case.te
        if key not in self.references:
            flags = case.model, RUN, case.losses, f"--micro-batch-size {case.whole_micro_batch}"
            start = self.folder()
            self.train(*flags, "--train-iters 1 --no-save-optim --save", start, te=case.te)
            saved = self.folder()
            run = self.train(*flags, "--pretrained-checkpoint", start, "--save", saved, te=case.te)
            self.references[key] = flags, start, run.losses, stored_tensors(saved / "iter_0000002")
        return self.references[key]

    def errors(self, case, before=None, resume=True):
        """The worst error of a parameter's state and of the loss after a resume, or the refusal's text."""
        flags, start, losses, expected = self.reference(case)
        is_distributed = any("--use-distributed-optimizer" in flag for flag in case.layout)
        layout = *case.layout, "--dist-ckpt-optim-fully-reshardable" * is_distributed
        saved = self.folder()
        words = f"--micro-batch-size {case.micro_batch} --exit-interval 2 --pretrained-checkpoint"
        before = before or (poison_until_awaited if is_distributed else None)
        options = {"ranks": case.ranks, "te": case.te, "before": before}
        outcome = self.train.start(*flags, *layout, words, start, "--save", saved, **options)[0].wait()
        if outcome.failed and not re.search("Traceback|lm loss", outcome.log) and "dirgeo: " in outcome.log:
            return outcome.log.rpartition("dirgeo: ")[2]
        outcome.checked()
        found = stored_tensors(saved / "iter_0000002")
        errors = {"gradient": worst_gradient(found, expected), "state": worst_state(found, expected)}
        if resume:
            # Megatron's plain optimizer cannot read the distributed one's state.
            anew = "--no-load-optim --exit-interval 3" * is_distributed
            rest = self.train(*flags, anew, "--load", saved, te=case.te).losses
            errors["resume"] = max((abs(a - b), "loss") for a, b in zip(rest, losses[2:], strict=False))
        shutil.rmtree(saved)
        return errors


def worst_gradient(found, expected):
    """Twice Adam's first moment is the second step's gradient plus half of the first's."""
    errors = ((2 * (found[key] - expected[key]).abs().max(), key) for key in expected if ".exp_avg." in key)
    return max((error.nan_to_num(float("inf")).item(), key) for error, key in errors)


def worst_state(found, expected):
    """The weights and both moments. A tensor's error is relative to its norm.

    One that is 0 but for rounding, such as that of the keys' bias, is measured against 1% of the largest.
    """
    moments = [key for key in expected if ".exp_avg." in key]
    floor = max(expected[key].norm() for key in moments) / 100
    errors = []
    for key in (key for key in expected if expected[key].is_floating_point() and "_extra_state" not in key):
        error = (found[key].float() - expected[key].float()).norm() / max(expected[key].norm(), floor)
        errors.append((error.nan_to_num(float("inf")).item(), key))
    return max(errors)


def assert_agrees(errors, is_delta_net=False):
    """A tiny delta net magnifies rounding: on one rank, the last bit of --adam-eps gave an error of 7e-5."""
    assert not isinstance(errors, str), errors
    limits = dict.fromkeys(errors, LIMIT) | dict.fromkeys(("gradient", "state") * is_delta_net, 10 * LIMIT)
    assert all(errors[name][0] <= limit for name, limit in limits.items()), errors
