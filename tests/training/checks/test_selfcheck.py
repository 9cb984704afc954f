"""The check before the money is spent."""

import json

from tests.support.on_te.releases import CI_RELEASE
from tests.support.ranks import Job


def lose_the_lse_gradient():
    from megatron_ext.geometry import torch_passes

    torch_passes._carry_lse_grad = lambda output, d_output, d_lse: output


def without_the_check():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training.checks import preflight

    preflight.compare_with_reference = lambda run, edit: None


def doctor(before=lambda: None):
    def run():
        import contextlib
        import io

        from megatron_ext.cli.main import main

        before()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return main(["doctor", "--json"]), json.loads(output.getvalue())

    return Job(run).wait().checked().values[0]


def test_start_up_check_leaves_the_run_alone_and_stops_a_wrong_gradient(train):
    flags = "--dirgeo-site value-exclude-self residual-mlp --hidden-dropout 0.1 --bf16 --train-iters 2"
    checked = train(flags)
    assert checked.log.count("matches the dense reference") == 2
    assert checked.log.count("the Triton kernels are not used") == 1
    assert checked.losses == train(flags, before=without_the_check).losses
    message = train.refusal(flags, before=lose_the_lse_gradient)
    assert "value-exclude-self on the torch backend" in message
    assert "megatron-core 0.21.0" in message


def test_start_up_check_stops_a_kernel_whose_sink_gradient_ignores_the_edit(train):
    """It reaches the sinks only if the kernel takes their gradient from the same row sums as the others."""

    def from_the_true_output():
        from tests.support.on_te.binary.flash_math import Attention

        backward = Attention.backward

        def patched(self, index, q, k, v, output, *rest):
            d_sinks = backward(self, index, q, k, v, self.forward(index, q, k, v)[0], *rest)[3]
            return *backward(self, index, q, k, v, output, *rest)[:3], d_sinks

        Attention.backward = patched

    flags = "--dirgeo-site value-exclude-self --softmax-type learnable --bf16"
    message = train.refusal(flags, before=from_the_true_output, te=CI_RELEASE)
    assert "with --softmax-type learnable, is" in message
    print(message)


def test_doctor_passes_here():
    code, report = doctor()
    assert code == 0
    assert report["versions"]["megatron-core"] == "0.21.0"
    assert len(report["checks"]) == 12
    assert all(0 < check["error"] < check["limit"] / 2 for check in report["checks"])


def test_doctor_names_each_broken_site():
    def sabotage():
        from megatron_ext.geometry import torch_passes

        lose_the_lse_gradient()
        forward = torch_passes.residual_forward
        torch_passes.residual_forward = lambda y, bias, z, *rest: (
            z + y + bias,
            forward(y, bias, z, *rest)[1],
        )

    code, report = doctor(sabotage)
    assert code == 1
    assert all(bool(check["problem"]) == (check["site"] != "value-full") for check in report["checks"])
