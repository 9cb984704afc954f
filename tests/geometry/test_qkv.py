"""The fused QKV path on the torch passes. `triton_interpreted.py` runs the same checks on the kernels."""

import gc
import weakref

import pytest
import torch

from megatron_ext.geometry.qkv.fused import split_qkv
from megatron_ext.geometry.qkv.passes import Norm, Rotary
from tests.support import qkv_checks
from tests.support.kernel_checks import EXCLUDE_SELF, FULL
from tests.support.qkv_checks import Layer


class TestOnTorch(qkv_checks.QKVChecks):
    device, exact = "cpu", torch.float64


@pytest.mark.parametrize("site", [FULL, EXCLUDE_SELF])
def test_the_graph_keeps_neither_the_projections_output_nor_anything_after_its_backward(site):
    layer = Layer(gain_offset=0.0, site=site)
    leaf, *gains = (x.requires_grad_() for x in layer.inputs())
    mixed = leaf.clone()
    gc.disable()  # a reference cycle would hold a layer's activations until the collector runs
    try:
        *qkv, link = layer.split(mixed, *gains)
        output = layer.attend(*qkv, link)
        projected, *inputs = (weakref.ref(x.untyped_storage()) for x in (mixed, *qkv))
        del mixed, qkv, link
        assert projected() is None and all(x() is not None for x in inputs)
        output.sum().backward()
        assert all(x() is None for x in inputs)
    finally:
        gc.enable()


def test_two_edits_cannot_share_one_link():
    layer = Layer(site=FULL)
    split = layer.split(layer.inputs()[0].requires_grad_())
    with pytest.raises(RuntimeError, match="edited twice"):
        (layer.attend(*split) + layer.attend(*split)).sum().backward()


@pytest.mark.parametrize(
    ("groups", "angles", "gain", "message"),
    [
        (4, (7, 16), 16, "into 4 groups"),
        (2, (7, 32), 16, "rotate 32 channels"),
        (2, (6, 16), 16, "6 rotary positions"),
        (2, (7, 16), 0, "query and key norms must have"),
    ],
)
def test_what_a_kernel_would_read_past_the_end_of_is_refused(groups, angles, gain, message):
    with pytest.raises(ValueError, match=message):
        split_qkv(
            torch.ones(7, 2, 6, 16), groups, Rotary(torch.ones(angles)), Norm(*torch.ones(2, gain), 0.1)
        )
