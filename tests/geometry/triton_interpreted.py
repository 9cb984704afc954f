"""Tests in Triton's interpreter, which takes over its process. test_triton.py runs them in one."""

import pytest
import torch

from tests.support import kernel_checks, qkv_checks
from tests.support.triton_interpreter import interpret_kernels

interpret_kernels()


class TestPasses(kernel_checks.PassesChecks):
    device = "cpu"


class TestFusedQKV(qkv_checks.QKVChecks):
    device = "cpu"


@pytest.mark.parametrize("case", ["residual", "value", "attention"])
def test_compiles_without_a_graph_break(case):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    kernel_checks.check_compiles_whole(case, "cpu", backend)
    assert "dirgeo.edit_forward" in graphs[0]
    assert "dirgeo.edit_backward" in graphs[0]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", kernel_checks.COMPILE_CASES)
def test_compiles_with_inductor(case, dynamic):
    with kernel_checks.lone_rank("gloo") as group:
        kernel_checks.check_compiles_whole(case, "cpu", "inductor", dynamic, group)
