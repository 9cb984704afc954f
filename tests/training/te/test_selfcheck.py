"""The start-up check on Transformer Engine: it passes, and it stops each fault that only a GPU could have."""

from pathlib import Path

import pytest

from tests.support.launchers import BIN, run_all
from tests.support.on_te.releases import CI_RELEASE, unpacked_or_skip
from tests.support.ranks import ROOT, free_port

MODEL = "--bf16 --num-layers 2 --hidden-size 64 --train-iters 1"
CP = "--context-parallel-size 2 --cp-comm-type"


def backward_reads_o(change):
    """Make the stand-in's backward see `change(O, dO)`, whatever O it is given."""

    def sabotage():
        import transformer_engine_torch as binary

        real = binary.fused_attn_bwd

        def backward(*arguments):
            arguments = list(arguments)
            output = [index for index, x in enumerate(arguments) if getattr(x, "ndim", 0) >= 3][3]
            arguments[output] = change(*arguments[output : output + 2])
            return real(*arguments)

        binary.fused_attn_bwd = backward

    return sabotage


def lose_the_lse_gradient_on_rank_1():
    import os

    from megatron_ext.geometry import torch_passes

    if os.environ["RANK"] == "1":
        torch_passes._carry_lse_grad = lambda output, d_output, d_lse: output


@pytest.mark.parametrize("site", ["none", "residual-mlp"])
def test_attention_is_checked_without_a_value_edit(train, site):
    broken = backward_reads_o(lambda output, grad: 0 * output)
    message = train.refusal(MODEL, f"--dirgeo-site {site}", te=CI_RELEASE, before=broken)
    assert "attention on the transformer_engine backend is" in message


def test_each_exchange_of_a_run_is_checked_and_one_wrong_rank_stops_all(train):
    flags = MODEL, "--dirgeo-site value-exclude-self", CP
    checked = train(*flags, "a2a all_gather", te=CI_RELEASE, ranks=2)
    assert checked.log.count("value-exclude-self matches the dense reference") == 1
    job, _ = train.start(
        *flags, "all_gather p2p", te=CI_RELEASE, ranks=2, before=lose_the_lse_gradient_on_rank_1
    )
    outcome = job.wait(grace=30)
    assert outcome.codes == [1, 1] and outcome.log.count("with --cp-comm-type all_gather, is") == 2


def test_a_backend_that_cannot_run_is_named_without_a_traceback(train):
    def no_kernel():
        import transformer_engine_torch as binary

        def fail(*arguments):
            raise RuntimeError("No execution plans support the graph")

        binary.fused_attn_fwd = fail

    message = train.refusal(MODEL, "--dirgeo-site value-full", te=CI_RELEASE, before=no_kernel)
    assert "fails on a tiny problem" in message and "No execution plans" in message


@pytest.mark.slow
def test_the_edit_in_place_is_checked(tmp_path):
    unpacked_or_skip(CI_RELEASE)
    launcher = (
        BIN / "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    script = Path(__file__).with_name("triton_in_place.py")
    run_all(
        [[*launcher, "-m", "tests.support.on_te", script]],
        tmp_path,
        TRITON_INTERPRET="1",
        PYTHONPATH=str(ROOT),
    )
