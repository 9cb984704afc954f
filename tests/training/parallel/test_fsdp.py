"""Megatron-FSDP and torch's FSDP2 train, resume and export, on CPU ranks and the stand-in for TE's binary."""

import pytest

from megatron_ext import DirgeoError
from tests.convert import conversions
from tests.support.comparisons import EDITS, LIMITS, distance
from tests.support.layouts import MODELS, SP, EngineTrainer
from tests.support.on_te import fsdp
from tests.support.on_te.releases import CI_RELEASE
from tests.support.patches import leave_out

FULL, EXCLUDE_SELF, _, JOINT = EDITS.values()
FSDP2 = "--use-torch-fsdp2 --no-gradient-accumulation-fusion"
MEGATRON = (
    "--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy optim_grads_params "
    "--megatron-fsdp-main-grads-dtype fp32"
)
VERSION_2 = f"{MEGATRON} --megatron-fsdp-version 2"
LLAMA, NEOX = "--swiglu --normalization RMSNorm", "--num-query-groups 4"
STEPS = (
    "--bf16 --untie-embeddings-and-output-weights --train-iters 3 --micro-batch-size 8 --global-batch-size 16"
)
slow = pytest.mark.slow


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def sharded(train, *flags, ranks=2, te=CI_RELEASE, before=fsdp.install, **options):
    return train(STEPS, *flags, ranks=ranks, te=te, before=before, **options)


@slow
@pytest.mark.parametrize(
    ("kind", "flags", "options"),
    [
        pytest.param(MEGATRON, (EXCLUDE_SELF, LLAMA), {}, id="Megatron's"),
        pytest.param(FSDP2, (FULL, LLAMA), {}, id="torch's"),
        pytest.param(FSDP2, (EXCLUDE_SELF, NEOX), {"te": None}, id="torch's, without TE"),
        pytest.param(VERSION_2, (FULL, NEOX), {}, id="Megatron's version 2"),
        pytest.param(MEGATRON, (JOINT, LLAMA, SP), {"ranks": 4}, id="Megatron's, TP 2"),
    ],
)
def test_it_follows_plain_data_parallelism_resumes_exactly_and_exports(train, tmp_path, kind, flags, options):
    saved = tmp_path / "saved"
    keep = {"inspect": conversions.logits_in_training}
    whole = sharded(train, kind, *flags, "--save-interval 1 --save", saved, **keep, **options)
    plain = sharded(train, *flags, "--dirgeo-qkv-path plain", before=None, **options)
    assert distance(whole, plain).within(LIMITS["bf16"]), distance(whole, plain)

    rest = sharded(train, kind, *flags, "--ckpt-step 1 --load", saved, **options)
    assert (rest.losses, rest.grad_norms) == (whole.losses[1:], whole.grad_norms[1:])

    assert "export: as " in whole.log and "converted" not in whole.log
    exported = conversions.export(saved, tmp_path / "exported")
    assert exported.agreement.difference <= exported.agreement.limit and not exported.edit.is_none
    assert conversions.distance(tmp_path / "exported", whole.values[0]) < 0.15  # logits of up to 4, in bf16


@slow
def test_fsdp2_needs_its_patches(train, tmp_path):
    def without(patch):
        return lambda: (leave_out(patch), fsdp.install())

    flags = FSDP2, FULL, "--save-interval 1 --save"
    with pytest.raises(AssertionError, match="KeyError: 0"):
        sharded(train, *flags, tmp_path / "failed", before=without("match_fsdp2_parameters"))
    whole = sharded(train, *flags, tmp_path / "saved")
    resume = FSDP2, FULL, "--ckpt-step 1 --load", tmp_path / "saved"
    rest = sharded(train, *resume, before=without("restore_fsdp2_steps"))
    assert rest.losses[0] == whole.losses[1] and abs(rest.losses[1] - whole.losses[2]) > 1e-3


@slow
def test_the_launch_promises_no_export_that_would_fail(train, tmp_path):
    result = sharded(train, MEGATRON, FULL, MODELS["MoE"], "--save-interval 3 --save", tmp_path / "saved")
    cause = "cannot read what --use-megatron-fsdp saves with --num-experts"
    assert f"export: NOT POSSIBLE: dirgeo {cause}" in result.log
    with pytest.raises(DirgeoError, match=cause):
        conversions.export(tmp_path / "saved", tmp_path / "exported")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (MEGATRON, "--use-megatron-fsdp needs a GPU"),
        (FSDP2, "--use-torch-fsdp2 needs a GPU"),
        (f"{FSDP2} --ckpt-format torch_dcp", "torch_dcp, but cannot resume"),
        (f"{VERSION_2} {LLAMA}", "cannot save a model with --swiglu"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(train, tmp_path, flags, message):
    assert message in train.refusal(STEPS, FULL, flags, "--save-interval 1 --save", tmp_path / "saved")
