"""Random combinations of flags end in training or in a clear refusal."""

import random
from collections import Counter

import pytest

from tests.support.layouts import MODELS, EngineTrainer, zero

# One choice is drawn from each of a few of these.
CHOICES = [
    [model for name, model in MODELS.items() if name != "GPT"],
    ["--tensor-model-parallel-size 2", "--tensor-model-parallel-size 2 --sequence-parallel"],
    ["--pipeline-model-parallel-size 2", "--context-parallel-size 2", "--expert-model-parallel-size 2"],
    [zero(0), zero(1), zero(2), zero(3), "--use-distributed-optimizer", "--overlap-grad-reduce"],
    ["--bf16", "--fp16 --initial-loss-scale 64", "--fp8-format hybrid", "--bf16 --fp32-residual-connection"],
    ["--optimizer sgd", "--optimizer muon", "--optimizer lion", "--decoupled-lr 1e-3", "--weight-decay 0"],
    ["--lr-decay-style WSD", "--lr-decay-style cosine --lr-warmup-iters 1", "--lr-warmup-iters 9",
        "--min-lr 1"],
    ["--recompute-granularity selective", "--recompute-granularity full", "--checkpoint-activations"],
    ["--split 100,0,0", "--split 969,30,1", "--split 1,1,1", "--split 50", "--mock-data", "--vocab-size 50"],
    ["--eval-iters 1 --eval-interval 1", "--eval-iters 2", "--full-validation --multiple-validation-sets"],
    ["--reset-position-ids --reset-attention-mask", "--eod-mask-loss", "--dataloader-inter-document-masking"],
    ["--dataloader-type cyclic", "--num-workers 1", "--no-mmap-bin-files", "--data-impl mmap",
        "--skip-train"],
    ["--global-batch-size 6", "--micro-batch-size 1", "--rampup-batch-size 2 2 8", "--seq-length 15"],
    ["--position-embedding-type none", "--position-embedding-type yarn", "--rotary-percent 0.5"],
    ["--window-size 4,0", "--softmax-type learnable", "--attn-logit-softcapping 5",
        "--attention-dropout 0.1"],
    ["--normalization rmsnorm", "--apply-layernorm-1p", "--qk-layernorm", "--qk-l2-norm", "--add-qkv-bias"],
    ["--squared-relu", "--quick-geglu", "--swiglu", "--openai-gelu", "--hidden-dropout 0.1"],
    ["--num-attention-heads 3", "--num-key-value-heads 1", "--kv-channels 6", "--num-layers 3"],
    ["--dirgeo-log-interval 1", "--dirgeo-scope joint", "--dirgeo-layers 1:", "--dirgeo-layers 9"],
    ["--ckpt-format torch", "--async-save", "--no-save-optim", "--finetune", "--dirgeo-ramp-steps 2"],
    ["--profile", "--log-params-norm", "--log-throughput", "--log-num-zeros-in-grad", "--deterministic-mode"],
    ["--calculate-per-token-loss", "--cross-entropy-loss-fusion", "--cuda-graph-impl local", "--use-mup"],
]  # fmt: skip
SITES = "none", "value-full", "value-exclude-self", "residual-attn", "value-full residual-mlp"


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_no_traceback_and_no_hang(tokens, tmp_path, seeds):
    train, endings, faults = EngineTrainer(tokens, tmp_path), Counter(), []
    for seed in seeds:
        draw = random.Random(seed)
        flags = [draw.choice(group) for group in draw.sample(CHOICES, draw.randint(2, 5))]
        flags += [f"--dirgeo-site {draw.choice(SITES)} --train-iters 2 --save-interval 2"]
        ranks = 2 if "parallel-size" in str(flags) else 1
        outcome = train.start(*flags, "--save", tmp_path / str(seed), ranks=ranks)[0].wait()
        last = outcome.log.rstrip().rpartition("dirgeo: ")[2]
        is_refusal = outcome.codes[0] == 1 and len(last.splitlines()) < 8
        has_run = not outcome.failed and ("iteration        2/" in outcome.log or "--skip-train" in flags)
        if "Traceback" in outcome.log or not (is_refusal or has_run):
            faults.append(f"{seed} {flags} {outcome.codes}\n{outcome.log[-700:]}")
        endings["refused" if outcome.failed else "trained"] += 1
    print(f"RESULT {dict(endings)}")
    assert not faults, "\n\n".join(faults)
    assert min(endings["trained"], endings["refused"]) >= 10
