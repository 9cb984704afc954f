"""The edits on the torch passes under `torch.compile(fullgraph=True)`."""

import pytest
import torch

from megatron_ext.geometry.projection import Projection
from tests.support.kernel_checks import COMPILE_CASES, EXCLUDE_SELF, attend, check_compiles_whole, lone_rank
from tests.support.numerics import random_qkv


@pytest.mark.parametrize("case", COMPILE_CASES)
def test_no_graph_break(case):
    with lone_rank("gloo") as group:
        check_compiles_whole(case, "cpu", group=group)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", COMPILE_CASES)
def test_inductor_gives_the_eager_results(case, dynamic):
    check_compiles_whole(case, "cpu", "inductor", dynamic)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "memory-efficient"])
def test_no_graph_break_in_the_cuda_attention_kernels(dtype):
    """The meta device traces them; `make test-gpu` runs them."""
    inputs = [x.to("meta", dtype).requires_grad_() for x in random_qkv(9)]
    torch.compiler.reset()
    compiled = torch.compile(
        attend(EXCLUDE_SELF, Projection(), passes=None), fullgraph=True, backend="aot_eager"
    )
    grads = torch.autograd.grad(compiled(*inputs).sum(), inputs)
    assert [x.shape for x in grads] == [x.shape for x in inputs]
