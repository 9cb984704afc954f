"""The rules are asked directly, with no launch. Then a launch must report all that they find."""

import pytest

from tests.support.layouts import MODELS, EngineTrainer, zero
from tests.support.on_te.releases import CI_RELEASE, OLDEST
from tests.support.rules import refusals

LATENT = MODELS["latent"].replace("--q-lora-rank 16", "--disable-bias-linear")
DOCUMENTS = "--dataloader-inter-document-masking"
CP = "--context-parallel-size 2"
PADDED = f"{CP} {DOCUMENTS} --bf16 --calculate-per-token-loss"
ON_TE, LOCAL_LAYERS, NO_TE = (CI_RELEASE, ""), (CI_RELEASE, "--transformer-impl local"), (None, "")

# Where, the flags, and a piece of each line of the one message.
REFUSED = {
    "masks on TE": (
        ON_TE,
        "--reset-attention-mask --window-size 3,2 --attention-backend fused --attn-logit-softcapping 1",
        [
            "--reset-attention-mask is ignored by Transformer Engine's attention",
            "Pass --window-size 3,0",
            "--attn-logit-softcapping needs Transformer Engine 2.20",
            "no attention kernel for --attention-backend fused and fp32",
            "no attention kernel for --attention-backend fused and --attn-logit-softcapping",
        ],
    ),
    "masks without TE": (
        NO_TE,
        "--reset-attention-mask --no-create-attention-mask-in-dataloader --pipeline-model-parallel-size 3",
        ["ignored by the middle stages", "ignored under --no-create-attention-mask-in-dataloader"],
    ),
    "dense attention": (
        NO_TE,
        f"--softmax-type learnable --attention-dropout 0.1 {DOCUMENTS} --window-size=-1,0",
        [f"--softmax-type and --attention-dropout with {DOCUMENTS} needs", "would mask every token"],
    ),
    "TE installed, not chosen": (
        LOCAL_LAYERS,
        f"--fp8-format hybrid --bf16 --fp32-residual-connection --use-te-activation-func {LATENT} "
        f"--qk-layernorm --moe-mlp-glu-interleave-size 8 {CP}",
        [
            "--fp8-format needs Transformer Engine's layers. Drop the flag, "
            "or do not set --transformer-impl to local",
            "--fp32-residual-connection needs",
            "--use-te-activation-func with GELU needs",
            "A LayerNorm on a latent query without --q-lora-rank needs",
            "--moe-mlp-glu-interleave-size needs",
            "--context-parallel-size needs Transformer Engine's attention",
        ],
    ),
    "exchanges": (
        ON_TE,
        "--context-parallel-size 4 --cp-comm-type a2a ring --attention-cp-layout contiguous",
        [
            "no attention kernel for fp32 (no --bf16 or --fp16) and --context-parallel-size",
            "no --attention-cp-layout contiguous",
            "2 key-value heads among 4 context ranks",
            "--cp-comm-type ring is unknown",
        ],
    ),
    "a ring": (
        ON_TE,
        f"{CP} --bf16 --window-size 3,0 --attention-dropout 0.1 --softmax-type off-by-one",
        [
            "--context-parallel-size and --softmax-type off-by-one and --window-size with --attention-drop",
            "--cp-comm-type p2p cannot run with --window-size",
            "--cp-comm-type p2p cannot run with --softmax-type",
        ],
    ),
    "padded documents": (
        ON_TE,
        f"{CP} {DOCUMENTS} --bf16 --num-experts 2 --moe-router-load-balancing-type seq_aux_loss "
        "--cuda-graph-impl local --moe-token-dispatcher-type allgather --disable-bias-linear",
        [
            "--cuda-graph-impl needs micro-batches of one length",
            "allgather needs micro-batches of one length",
            "Pass --micro-batch-size 1",
        ],
    ),
    "biases without TE": (
        NO_TE,
        "--num-experts 2 --moe-layer-freq [1,0] --recompute-activations --recompute-modules mlp",
        ["--recompute-modules mlp hangs", "Pass --disable-bias-linear"],
    ),
    "sequential experts with biases": (
        ON_TE,
        "--num-experts 2 --no-moe-grouped-gemm",
        ["experts that have biases fail on this Transformer Engine"],
    ),
    "grouped experts with fused GELU": (
        ON_TE,
        "--num-experts 2 --moe-grouped-gemm",
        ["--no-bias-gelu-fusion"],
    ),
    "an old release": (
        (OLDEST, ""),
        f"{PADDED} --cp-comm-type allgather",
        [f"all_gather with {DOCUMENTS} needs Transformer Engine 2.18"],
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if "old" in name else ()) for name in REFUSED]
)
def test_each_flag_that_a_backend_cannot_honour_is_named(name):
    (te, choice), flags, expected = REFUSED[name]
    lines = refusals(f"{choice} {flags}", te=te).before
    assert len(lines) == len(expected), lines
    for line, piece in zip(lines, expected, strict=True):
        assert piece in line


# One mistake for each stage -> a piece of its line.
MISTAKES = {
    "--num-layer 2": "--num-layers if you meant that",
    "--window-size 3,2": "Pass --window-size 3,0",
    "--dataloader-type external": "Choose single or cyclic",
    "--optimizer-cuda-graph --exit-signal-handler-for-training": "Use --exit-signal-handler,",
    "--log-num-zeros-in-grad": "--deepspeed cannot run with --log-num-zeros-in-grad",
    "--dirgeo-site value-exclude-self --attention-dropout 0.1": "Pass --attention-dropout 0",
    "--dirgeo-layers 9": "Change --dirgeo-layers",
}


@pytest.mark.parametrize(
    ("flags", "pieces"),
    [
        ("--split 100,0,0 --eval-iters 1", ["no validation data"]),
        ("--swiglu --hidden-size 16", ["Pass --ffn-hidden-size 64"]),
        ("--dirgeo-qkv-path fused", ["--dirgeo-qkv-path fused is not possible"]),
        ("--tensor-model-parallel-size 2", ["Megatron refuses these flags: world size"]),
        ("--num-query-groups 3", ["Megatron refuses these flags: num_query_groups"]),
    ],
    ids=["data", "no MLP", "QKV path", "Megatron's validation", "Megatron's config"],
)
def test_one_launch_reports_the_refusals_of_every_stage(tokens, tmp_path, flags, pieces):
    engine = zero(2) | {"gradient_clipping": 7, "gradient_accumulation_steps": 4}
    message = EngineTrainer(tokens, tmp_path).refusal(*MISTAKES, engine, flags)
    expected = [*MISTAKES.values(), '"gradient_clipping" is 7', *pieces]
    assert [piece for piece in expected if message.count(piece) != 1] == [], message


def test_the_rules_can_be_asked_about_flags_that_lack_the_models_sizes(tokens, tmp_path):
    train = EngineTrainer(tokens, tmp_path)
    (path := tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 3}, "train_batch_size": 8}')
    flags = "--dirgeo-site value-exclude-self --deepspeed --num-experts 2 --swiglu --deepspeed_config"
    train.arguments = lambda: ([*flags.split(), str(path)], tmp_path)
    message = train.refusal()
    assert "Pass --attention-dropout 0" in message and "Megatron refuses these flags" in message
