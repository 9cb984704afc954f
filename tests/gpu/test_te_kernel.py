"""Both value edits on the real Transformer Engine."""

import pytest
import torch

from tests.support.checks import check_names, run_check

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CHECKS = "tests.support.te_checks"


@pytest.mark.parametrize("name", check_names(CHECKS))
def test_attention(name):
    pytest.importorskip("transformer_engine.pytorch")
    run_check(CHECKS, name, "cuda")
