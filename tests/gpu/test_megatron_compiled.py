"""On a GPU, Megatron compiles its small functions. `make test-bundle` runs this with the oldest torch."""

import pytest
import torch

from tests.gpu.launches import python

ERROR_OF_THE_COMPILED_NORM = """
import sys, torch
from megatron_ext.compat import prepare_megatron
from tests.support.patches import leave_out
for patch in sys.argv[1:]:
    leave_out(patch)
prepare_megatron()
from megatron.core.ssm.gated_delta_net import common
torch.compiler.set_stance("default")
x, incoming = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
compiled = torch.compile(lambda x: 1 * common.torch_l2norm(x), backend="aot_eager", fullgraph=True)
got, wanted = (
    torch.autograd.grad(norm(x.requires_grad_()), x, incoming)[0]
    for norm in (compiled, lambda x: x.double() / x.double().norm(dim=-1, keepdim=True))
)
print(float((got - wanted).norm() / wanted.norm()))
"""


@pytest.mark.slow
def test_the_delta_nets_norm_has_a_gradient():
    assert float(python("-c", ERROR_OF_THE_COMPILED_NORM)) < 1e-5
    if torch.__version__.startswith("2.11."):
        assert float(python("-c", ERROR_OF_THE_COMPILED_NORM, "keep_the_norms_gradient")) == 1
