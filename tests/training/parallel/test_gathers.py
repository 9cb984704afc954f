"""No weight is read before its gather has ended. Each has a bucket of its own, and is NaN until awaited."""

import pytest

from tests.support.draws import EXPERTS
from tests.support.layouts import DELTA_NET_SIZES, EVERYTHING, FULL_RECOMPUTE, MODELS, EngineTrainer
from tests.support.on_te import mamba_ssm
from tests.support.on_te.releases import CI_RELEASE
from tests.support.races import ONE_BUCKET_EACH, poison_until_awaited

DELTA_NET = f"{MODELS['delta net']} --gdn-kernel-backend torch"
SHARED = (
    f"{EXPERTS} --moe-shared-expert-intermediate-size 16 --moe-shared-expert-gate "
    "--moe-shared-expert-overlap --moe-token-dispatcher-type alltoall"
)
MAMBA = "--mamba-state-dim 8 --mamba-head-dim 8 --mamba-num-groups 2 --disable-mamba-mem-eff-path"
FULL = "--dirgeo-site value-full"
MODELS_TRIED = {
    "delta net": (DELTA_NET, None),
    "second delta net": (f"{DELTA_NET} --experimental-attention-variant gdn2 {FULL_RECOMPUTE}", None),
    "pattern": (
        f"{DELTA_NET_SIZES} --hybrid-layer-pattern G-*- --num-layers 4 --dirgeo-log-interval 1",
        None,
    ),
    "shared expert": (SHARED, None),
    "sinks, prediction": ("--softmax-type learnable --mtp-num-layers 1 --qk-layernorm", None),
    "latent": (f"{MODELS['latent']} --qk-layernorm", None),
    "fused QKV path": (
        f"{MODELS['Llama']} {FULL} --dirgeo-qkv-path fused --dirgeo-log-interval 1",
        CI_RELEASE,
    ),
    "grouped experts": (f"{SHARED} --moe-grouped-gemm {FULL}", CI_RELEASE),
    "latent on TE": (f"{MODELS['latent']} --qk-layernorm {FULL}", CI_RELEASE),
    "Mamba": (f"{MAMBA} --hybrid-layer-pattern M-*- --num-layers 4 {FULL}", CI_RELEASE),
}


def launch(tokens, folder, name, before=lambda: None):
    model, te = MODELS_TRIED[name]

    def prepare():
        poison_until_awaited()
        if name == "Mamba":
            mamba_ssm.install()
        before()

    flags = EVERYTHING, model, ONE_BUCKET_EACH, "--train-iters 3 --global-batch-size 4 --rerun-mode disabled"
    return EngineTrainer(tokens, folder).start(*flags, ranks=2, te=te, before=prepare)[0].wait()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "delta net" else pytest.mark.slow) for name in MODELS_TRIED],
)
def test_every_weight_is_awaited(tokens, tmp_path, name):
    assert "iteration        3/" in launch(tokens, tmp_path, name).checked().log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delta net", "pattern", "shared expert"])
def test_megatron_alone_does_not_wait(tokens, tmp_path, name):
    def without_the_wait():
        from megatron_ext.mcore import borrowed_weights

        borrowed_weights.borrowings = lambda model: ()

    outcome = launch(tokens, tmp_path, name, without_the_wait)
    assert outcome.failed and "NaN" in outcome.log and "iteration        1/" in outcome.log
