"""Every flag on which the two backends differ is honoured by both, or refused by name.

Transformer Engine (TE) is its real Python over the stand-in for its binary.
"""

from functools import partial
from typing import NamedTuple

import pytest

from tests.support.layouts import SP, EngineTrainer
from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST
from tests.support.patches import leave_out

EDIT = "--dirgeo-site value-full --kv-channels 8 --train-iters 3"
LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear --ffn-hidden-size 64"
EXPERTS = f"{LLAMA} --num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall"
LATENT = (
    "--multi-latent-attention --num-query-groups 4 --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 8 "
    "--v-head-dim 8 --rope-type rope --no-rope-fusion --disable-bias-linear"
)
NO_BIAS = "--disable-bias-linear"
DOCUMENTS = "--dataloader-inter-document-masking"


class Case(NamedTuple):
    flags: str
    model: str = ""
    te: str = CI_RELEASE
    ranks: int = 1
    quick: bool = False


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def cases(table):
    return [
        pytest.param(case, id=case.flags.replace("--", ""), marks=() if case.quick else pytest.mark.slow)
        for case in table
    ]


HONOURED = [
    # Masks and positions
    Case(DOCUMENTS),
    Case(f"{DOCUMENTS} --bf16"),
    Case(f"{DOCUMENTS} --reset-attention-mask --window-size 3,0", te=OLDEST),
    Case("--reset-position-ids --eod-mask-loss --position-embedding-type learned_absolute"),
    Case("--window-size 3,0 --window-attn-skip-freq 2"),
    Case("--window-size=-1,0"),
    Case("--rotary-interleaved --rotary-percent 0.5 --rotary-base 500"),
    Case("--use-rope-scaling --rotary-seq-len-interpolation-factor 2 --no-rope-freq 2"),
    Case("--position-embedding-type yarn"),
    # Softmax
    Case("--apply-query-key-layer-scaling"),
    Case("--apply-query-key-layer-scaling --attention-backend unfused --fp16 --initial-loss-scale 64"),
    Case("--attention-softmax-in-fp32 --bf16"),
    Case("--use-mup --mup-base-hidden-size 16"),
    Case("--attn-logit-softcapping 1 --apply-query-key-layer-scaling --window-size 3,0", te=NEWEST),
    Case("--softmax-type learnable"),
    Case("--softmax-type off-by-one"),
    Case("--attention-output-gate"),
    Case("--attention-backend local --reset-attention-mask"),
    Case("--attention-backend local --spec local --attn-logit-softcapping 1"),
    # Norms
    Case("--qk-l2-norm --apply-layernorm-1p", quick=True),
    Case("--apply-layernorm-1p --qk-layernorm --norm-epsilon 0.1", LLAMA),
    Case("--apply-layernorm-1p --bf16 --tensor-model-parallel-size 2 --sequence-parallel", ranks=2),
    Case("--fused-residual-rmsnorm --num-experts 2", LLAMA),
    # Biases and activations
    Case("--add-qkv-bias", LLAMA),
    Case("--no-bias-gelu-fusion --no-bias-dropout-fusion"),
    Case("--squared-relu --no-bias-gelu-fusion"),
    Case("--quick-geglu --activation-func-clamp-value 0.5 --glu-linear-offset 1 --num-experts 2", NO_BIAS),
    Case("--use-te-activation-func --no-bias-swiglu-fusion", LLAMA),
    Case("--use-transformer-engine-op-fuser", LLAMA),
    # Experts
    Case("--moe-grouped-gemm --activation-func-clamp-value 0.5 --moe-layer-freq 2", EXPERTS),
    Case("--moe-grouped-gemm --num-experts 2 --no-bias-gelu-fusion --expert-model-parallel-size 2", ranks=2),
    Case("--moe-apply-probs-on-input --moe-router-topk 1 --moe-router-pre-softmax", EXPERTS),
    Case("--moe-shared-expert-intermediate-size 16 --moe-router-dtype fp32 --qk-l2-norm", EXPERTS),
    Case("--moe-expert-capacity-factor 0.8 --moe-aux-loss-coeff 0.1", EXPERTS),
    # Latent attention and multi-token prediction
    Case("--kv-lora-rank 16", LATENT),
    Case("--q-lora-rank 16 --rope-type yarn --rotary-scaling-factor 4", LATENT),
    Case("--q-lora-rank 16 --qk-layernorm", LATENT),
    Case("--qk-layernorm --normalization RMSNorm --apply-layernorm-1p", LATENT),
    Case("--qk-layernorm --normalization RMSNorm --tensor-model-parallel-size 2", LATENT, ranks=2),
    Case(f"--qk-layernorm --normalization RMSNorm {SP}", LATENT, ranks=2),
    Case("--qk-layernorm --dirgeo-no-query-norm", LATENT),
    Case(f"--q-lora-rank 16 {DOCUMENTS}", LATENT),
    Case("--softmax-type learnable --q-lora-rank 16", LATENT),
    Case("--mtp-num-layers 1"),
    # Recomputation and the optimizer
    Case("--recompute-granularity selective --recompute-modules core_attn mlp", LLAMA),
    Case("--recompute-granularity selective --recompute-modules moe", EXPERTS),
    Case("--weight-decay 0.5 --adam-beta1 0.5 --adam-eps 1e-3"),
]


def assert_agree(result, reference, sixteen_bits):
    loss, norm = (3e-3, 2e-2) if sixteen_bits else (1e-5, 1e-5)
    assert result.losses == pytest.approx(reference.losses[-len(result.losses) :], rel=loss)
    assert result.grad_norms == pytest.approx(reference.grad_norms[-len(result.losses) :], rel=norm)


@pytest.mark.parametrize("case", cases(HONOURED))
def test_both_backends_train_alike_from_one_checkpoint(train, tmp_path, case):
    flags, saved = (EDIT, case.model, case.flags), tmp_path / "saved"
    on_te = train(*flags, "--save-interval 1 --save", saved, te=case.te, ranks=case.ranks)
    local = train(*flags, "--ckpt-step 1 --load", saved, ranks=case.ranks)
    assert "Transformer Engine" in on_te.log.split("dirgeo: backend:")[1].splitlines()[0]
    assert len(local.losses) == 2
    assert_agree(local, on_te, "--bf16" in case.flags or "--fp16" in case.flags)


TP = "--tensor-model-parallel-size 2"


@pytest.mark.slow
@pytest.mark.parametrize("te", [None, CI_RELEASE], ids=["local", "TE"])
def test_latent_attention_on_two_tensor_ranks_follows_one(train, tmp_path, te):
    flags, saved = (EDIT, LATENT, "--q-lora-rank 16 --qk-layernorm"), tmp_path / "saved"
    whole = train(*flags, "--save-interval 1 --save", saved, te=te)
    split = partial(train, *flags, TP, "--ckpt-step 1 --load", saved, te=te, ranks=2)
    assert_agree(split(), whole, sixteen_bits=False)
    assert_agree(split("--sequence-parallel"), whole, sixteen_bits=False)
    for patch in ["sum_shared_key_gradient", *([] if te else ["average_query_norm_gradient"])]:
        unpatched = split(before=partial(leave_out, patch))
        assert unpatched.grad_norms != pytest.approx(whole.grad_norms[1:], rel=1e-4), patch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("te", "layout", "is_right"),
    [(None, SP, False), (CI_RELEASE, TP, False), (CI_RELEASE, SP, True)],
    ids=["local", "TE", "TE, sequence parallelism"],
)
def test_latent_attention_is_refused_where_an_older_megatron_has_wrong_gradients(train, te, layout, is_right):
    def as_on_an_older_release():
        from megatron_ext.mcore import refusals

        refusals.is_pinned = lambda: False

    flags = EDIT, LATENT, "--q-lora-rank 16 --train-iters 1", layout
    outcome = train.start(*flags, ranks=2, te=te, before=as_on_an_older_release)[0].wait()
    assert outcome.failed != is_right and ("latent attention wrong gradients" in outcome.log) != is_right


@pytest.mark.slow
def test_a_fused_down_projection_is_refused_only_where_megatron_cannot_save_it(train, tmp_path):
    flags = EDIT, LATENT, "--q-lora-rank 16 --qk-layernorm --mla-down-proj-fusion --save-interval 2"
    assert "--mla-down-proj-fusion" in train.refusal(*flags, "--save", tmp_path / "saved", te=CI_RELEASE)
    flags += ("--use-distributed-optimizer",)
    whole = train(*flags, "--save", tmp_path / "saved", te=CI_RELEASE)
    assert train(*flags, "--ckpt-step 2 --load", tmp_path / "saved", te=CI_RELEASE).losses == whole.losses[2:]
