"""Tests that need TRITON_INTERPRET=1 before Triton is imported. test_triton.py runs them in a process."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from megatron_ext.geometry import dispatch
from megatron_ext.geometry.triton import passes
from tests.support import kernel_checks


@pytest.fixture(autouse=True)
def round_like_a_gpu(monkeypatch):
    """The interpreter truncates to bf16, where a GPU rounds to nearest."""
    convert = interpreter._convert_float

    def rounded(data, source, target, mode):
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(data, source, target, mode)
        return torch.tensor(np.array(data)).bfloat16().view(torch.uint16).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", rounded)


class TestPasses(kernel_checks.PassesChecks):
    device = "cpu"


@pytest.fixture
def dispatched(monkeypatch):
    """The passes are picked inside the compiled code, as on a GPU."""
    monkeypatch.setattr(dispatch, "_triton_passes", passes)
    monkeypatch.setattr(dispatch, "_on_recent_gpu", lambda x: True)


@pytest.mark.parametrize("case", ["residual", "value", "attention"])
def test_compiles_without_a_graph_break(case, dispatched):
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
def test_compiles_with_inductor(case, dynamic, dispatched):
    with kernel_checks.lone_rank("gloo") as group:
        kernel_checks.check_compiles_whole(case, "cpu", "inductor", dynamic, group)
