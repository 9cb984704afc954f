"""Whatever trains is exported, as the launch said it would be, and comes back with the same tensors."""

import random
import re
from collections import Counter

import pytest

from megatron_ext.matching.obstacles import NotExportableError
from tests.convert.conversions import DELTA_NET, YARN
from tests.convert.shipping import largest_error, losses_alone, losses_in_training, there_and_back

SITES = ("none", "value-full", "value-exclude-self", "residual-attn", "value-full residual-attn residual-mlp")
MUP = "--use-mup --mup-base-hidden-size 16"
UNFUSED = "--no-bias-gelu-fusion --no-bias-swiglu-fusion"
SOFT_CLAMP = "--activation-func-tanh-clamp-scale 1.5"
QUANTILES = (
    "--moe-router-load-balancing-type quantile_balancing --moe-router-quantile-balancing-estimation-scope"
)
SHARED = "--disable-bias-linear --moe-shared-expert-intermediate-size 20"
# The first entry of a list is the usual one. The others are what a model may have in its place.
COMMON = [
    ["--normalization RMSNorm", "--normalization LayerNorm"],
    ["", "--apply-layernorm-1p", "--norm-epsilon 1e-2"],
    ["--disable-bias-linear", "", "--disable-bias-linear --add-qkv-bias"],
    [
        *("--swiglu", "", "--squared-relu", "--quick-geglu", "--swiglu --glu-linear-offset 0.5"),
        *(
            "--quick-geglu --activation-func-clamp-value 0.7 --glu-linear-offset 1",
            f"--squared-relu {SOFT_CLAMP}",
        ),
        f"--swiglu {SOFT_CLAMP} --activation-func-tanh-clamp-scale-linear 0.8",
    ],
    ["", "--untie-embeddings-and-output-weights"],
    ["", "--softmax-type off-by-one", "--softmax-type learnable", "--attn-logit-softcapping 0.8"],
    ["", "--window-size 5,0", "--window-size 3,0 --window-attn-skip-freq 2"],
    ["", MUP, f"{MUP} --mup-embedding-mult 3 --mup-base-head-dim 4", "--use-mup --mup-attn-scale-power 0.25"],
]
GROUPED = [
    ["", "--num-query-groups 4", "--num-query-groups 1 --kv-channels 12"],
    ["", "--qk-layernorm", "--qk-l2-norm"],
    ["", "--attention-output-gate"],
    [
        "",
        *(f"--position-embedding-type {kind}" for kind in ("none", "learned_absolute", f"yarn {YARN}")),
        *("--rotary-percent 0.5", "--rotary-interleaved --rotary-percent 0.75", "--no-rope-freq 2"),
        "--use-rope-scaling --rotary-base 500000 --rotary-seq-len-interpolation-factor 2",
    ],
]
LATENT = [
    [
        "--multi-latent-attention --num-query-groups 4 --kv-lora-rank 8 --qk-head-dim 4 "
        "--qk-pos-emb-head-dim 8 --v-head-dim 6 --no-rope-fusion"
    ],
    [
        "--qk-layernorm --q-lora-rank 12",
        "--q-lora-rank 12",
        "",
        "--qk-layernorm --dirgeo-no-query-norm",
        "--qk-layernorm",
    ],
    [
        *("", f"{YARN} --mscale-all-dim 0.7 --original-max-position-embeddings 8"),
        *(
            "--rope-type rope --rotary-percent 0.5",
            "--rope-type rope --rotary-scaling-factor 4 --rotary-base 50 --mscale-all-dim 0.7",
        ),
        "--position-embedding-type learned_absolute",
    ],
]
EXPERTS = [
    ["--num-experts 8 --moe-ffn-hidden-size 12"],
    ["", "--moe-layer-freq [0,1]", "--moe-layer-freq [1,0]"],
    ["", SHARED, f"{SHARED} --moe-shared-expert-gate"],
    ["", "--moe-router-topk-scaling-factor 2.5"],
]
ROUTERS = [
    *("", "--moe-router-pre-softmax", "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"),
    *("--moe-router-score-function sqrtsoftplus", "--moe-router-load-balancing-type sinkhorn"),
    "--moe-router-load-balancing-type sinkhorn --moe-router-topk 1 --moe-router-pre-softmax",
    "--moe-router-score-function sigmoid --moe-router-topk 1 --moe-apply-probs-on-input",
    "--moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk 3 --moe-router-pre-softmax",
    "--moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk 3 --moe-router-enable-expert-bias "
    "--moe-router-score-function sigmoid",
    *(f"{QUANTILES} micro_batch", f"{QUANTILES} global_batch --moe-router-score-function sigmoid"),
    "--moe-expert-capacity-factor 1",
]
# What a token gets from a full expert depends on the rest of its batch.
EXCEPTION = "--moe-expert-capacity-factor"
QUICK = (0, 42)


HYBRID_SEEDS = range(120, 140)
QWEN = "--qk-layernorm --attention-output-gate"


def random_flags(seed):
    generator = random.Random(seed)
    boldness = generator.choice([0.15, 0.4, 0.7])
    lists = COMMON + (LATENT if generator.random() < 0.25 else GROUPED)
    flags = [generator.choice(ROUTERS)] if generator.random() < 0.5 else []
    for usual, *others in lists + EXPERTS * len(flags):
        flags.append(generator.choice(others) if others and generator.random() < boldness else usual)
    if seed in HYBRID_SEEDS:  # a delta net needs SiLU
        flags = [flag for flag in flags if not re.search("relu|geglu", flag)]
        is_qwen = generator.random() < 0.5 and not re.search("latent|l2-norm", " ".join(flags))
        pattern = generator.choice(["2", "[0,1]"])
        flags += [f"--swiglu {DELTA_NET} --linear-attention-freq {pattern}", QWEN * is_qwen]
    words = " ".join(filter(None, flags))
    words += " --moe-router-bias-update-rate 0.05" * ("expert-bias" in words)
    words = words.replace(" --add-qkv-bias", "") if "latent" in words else words
    sites = [site for site in SITES if not ("exclude" in site and "softcapping" in words)]
    is_plain = not re.search("experts|clamp|offset|relu|geglu", words)
    return f"{words} {'' if is_plain else UNFUSED} --dirgeo-site {generator.choice(sites)} --vocab-size 96"


def ship(train, folder, flags):
    """Return what became of the model, and its tokens' losses if it was exported."""
    losses, log = losses_in_training(train, folder, flags)
    (line,) = re.findall("dirgeo: export: (.*)", log)
    if EXCEPTION in flags:
        with pytest.raises(NotExportableError) as refusal:
            there_and_back(folder)
        assert line.startswith(f"NOT POSSIBLE: {refusal.value.obstacle}.") and EXCEPTION in line
        return "refused", None
    family = there_and_back(folder)[0].family
    assert line.partition(". ")[0] == f"as {family}"
    return family, losses


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(QUICK, id="quick"),
        *(pytest.param(range(x, x + 20), id=f"from {x}", marks=pytest.mark.slow) for x in range(0, 140, 20)),
    ],
)
def test_random_architectures(train, tmp_path, seeds):
    outcomes, expected = Counter(), {}
    for seed in seeds:
        print(seed, flags := random_flags(seed))
        family, losses = ship(train, tmp_path / str(seed), flags)
        outcomes[family] += 1
        if losses is not None:
            expected[tmp_path / str(seed) / "export"] = losses
    errors = {path: largest_error(x, expected[path]) for path, x in losses_alone(expected, tmp_path).items()}
    print(f"RESULT {dict(outcomes)}; {max(errors.values()):.1e} at most for a token")
    assert {path.parent.name: error for path, error in errors.items() if not error < 1e-4} == {}
