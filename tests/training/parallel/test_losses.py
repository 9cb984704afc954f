"""Each loss has the same gradient however the batch is cut. `test_random_layouts.py` draws many more."""

from functools import partial

import pytest

from tests.support.draws import EXPERTS, Case, Comparisons, assert_agrees
from tests.support.layouts import PP, SP, EngineTrainer, zero
from tests.support.on_te import fsdp
from tests.support.on_te.releases import CI_RELEASE
from tests.support.patches import leave_out
from tests.support.rules import refusals

slow = pytest.mark.slow
EDIT = "--dirgeo-site value-full"
BALANCED = f"{EDIT} --moe-aux-loss-coeff 1 --moe-z-loss-coeff 0.1 --moe-router-load-balancing-type"
# By its definition it counts the tokens that all ranks have seen so far in the step. So its gradient depends
# on how many samples go through at once, here 4, and not on how the ranks share those.
GLOBAL = Case(EXPERTS, f"{BALANCED} global_aux_loss", whole_micro_batch=4)
MTP = "--mtp-num-layers 2 --mtp-loss-scaling-factor 1 --untie-embeddings-and-output-weights"


@pytest.fixture(scope="module")
def compared(tokens, tmp_path_factory):
    return partial(Comparisons(EngineTrainer(tokens, tmp_path_factory.mktemp("losses"))).errors, resume=False)


def test_the_global_balancing_loss_keeps_its_strength_on_two_ranks(compared):
    assert_agrees(compared(GLOBAL))


@slow
def test_megatron_weakens_the_global_balancing_loss(compared):
    assert compared(GLOBAL, before=partial(leave_out, "keep_global_balancing_strength"))["state"][0] > 0.1


@slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("", f"{EDIT} --eod-mask-loss"), id="masked tokens"),
        pytest.param(Case("", f"{EDIT} --eod-mask-loss", [zero(2)]), id="masked tokens, ZeRO"),
        pytest.param(
            Case("", f"{EDIT} --eod-mask-loss", ["--ddp-average-in-collective"]), id="masked, averaged"
        ),
        pytest.param(Case(MTP, f"{EDIT} --eod-mask-loss", [PP]), id="prediction, masked tokens"),
        pytest.param(Case(MTP, f"{EDIT} --dataloader-inter-document-masking"), id="prediction, documents"),
        pytest.param(
            Case(EXPERTS, f"{GLOBAL.losses} --eod-mask-loss", whole_micro_batch=4), id="global, masked tokens"
        ),
        # These two are by their definitions per sequence, and per micro-batch.
        pytest.param(Case(EXPERTS, f"{BALANCED} seq_aux_loss", micro_batch=1), id="seq_aux_loss"),
        pytest.param(Case(EXPERTS, f"{BALANCED} aux_loss", [SP], whole_micro_batch=2), id="aux_loss"),
    ],
)
def test_a_loss_is_independent_of_the_cut(compared, case):
    assert_agrees(compared(case))


@slow
def test_megatrons_mean_of_means_depends_on_the_cut(compared):
    def without_the_pick():
        from megatron_ext.training import backend

        backend.counts_vary = lambda args: False

    assert compared(Case("", f"{EDIT} --eod-mask-loss"), before=without_the_pick)["state"][0] > 1e-3


@slow
@pytest.mark.parametrize("mask", ["", "--eod-mask-loss"])
def test_context_parallelism_leaves_the_losses_their_weights(train, tmp_path, mask):
    """Its attention takes only 16 bits. Each loss in turn makes most of the gradient."""
    flags = f"{EXPERTS} {EDIT} {mask} --bf16 --train-iters 1 --num-layers 2 --micro-batch-size 8"
    run = partial(train, flags, "--moe-token-dispatcher-type alltoall", te=CI_RELEASE)
    (plain,) = run("--save-interval 1 --save", tmp_path / "start").grad_norms
    kinds = ("aux_loss", "seq_aux_loss", "global_aux_loss")
    balancing = [f"--moe-aux-loss-coeff 30 --moe-router-load-balancing-type {kind}" for kind in kinds]
    for loss in ("--moe-z-loss-coeff 1", *balancing):
        again = partial(run, loss, "--pretrained-checkpoint", tmp_path / "start")
        (expected,) = again().grad_norms
        assert expected > 2 * plain
        assert again("--context-parallel-size 2", ranks=2).grad_norms == pytest.approx([expected], rel=3e-2)


@slow
def test_fsdp2_divides_by_the_tokens(train):
    flags = (
        f"{EDIT} --eod-mask-loss --bf16 --untie-embeddings-and-output-weights --train-iters 1 --num-layers 2"
    )
    sharded = partial(
        train, flags, "--use-torch-fsdp2 --no-gradient-accumulation-fusion", ranks=2, te=CI_RELEASE
    )
    (expected,) = train(flags, te=CI_RELEASE).grad_norms
    assert sharded(before=fsdp.install).grad_norms == pytest.approx([expected], rel=2e-2)
    unpatched = sharded(before=lambda: (leave_out("divide_fsdp2_gradients_by_tokens"), fsdp.install()))
    assert unpatched.grad_norms[0] > 10 * expected


def test_a_constant_loss_scale_is_not_applied_to_a_sum_unasked():
    flags = "--fp16 --loss-scale 1024 --eod-mask-loss"
    assert "Drop --loss-scale" in "".join(refusals(flags).before)
    assert refusals(f"{flags} --calculate-per-token-loss").before == []
