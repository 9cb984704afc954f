"""The value edits on Transformer Engine's attention module in FP8, against the dense reference."""

import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch import autocast
from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

from megatron_ext.errors import DirgeoError
from megatron_ext.geometry import torch_passes
from megatron_ext.geometry.projection import KernelNeeds
from tests.mcore.te.checks_context import own_tokens
from tests.support.on_te import binary, gpu
from tests.support.te_cases import dense
from tests.support.te_checks import EXCLUDE_SELF, FULL, edited, inputs, stock

BLACKWELL = (10, 0)  # the first with current scaling in attention
RECIPES = DelayedScaling, Float8CurrentScaling
UNEDITED = {"scales": (1, 1)}
# Of the output, dq, dk and dv. Gradients pass through E5M2, which has two bits of mantissa.
LIMITS = torch.tensor([0.07, 0.15, 0.15, 0.12])


def errors(attention, recipe, shared=1, group=None, **edit):
    """All values have a part in common, `shared` times their own, so the edit has much to remove."""
    q, k, v = inputs(64)
    qkv, incoming = [x.bfloat16() for x in (q, k, v + shared * v[:1])], (3 * q.roll(5, 0)).bfloat16()
    mine = own_tokens([64], group) if group else slice(None)
    recipe = recipe(fp8_dpa=True)

    def in_fp8(*qkv):
        with autocast(recipe=recipe, amax_reduction_group=group):
            return attention(*qkv)

    def run(function, tensors, incoming):
        leaves = [x.clone().requires_grad_() for x in tensors]
        output = function(*leaves).view(incoming.shape)
        output.backward(incoming)
        return output.detach(), *(x.grad for x in leaves)

    for _ in range(3):  # delayed scaling learns its scales from earlier steps
        results = run(in_fp8, [x[mine] for x in qkv], incoming[mine])
    assert int(_attention_backends["fused_attention_backend"]) == binary.NVTE_Fused_Attn_Backend.NVTE_FP8
    expected = (x[mine] for x in run(dense(site=FULL, **edit), [x.double() for x in qkv], incoming.double()))
    found = torch.stack([(x - y).norm() / y.norm() for x, y in zip(results, expected, strict=True)])
    print(type(recipe).__name__, edit, found.numpy().round(3))
    return found


@contextmanager
def lending():
    """Where `ROW_SUMS` allows it, hand attention the edited output, as only the Triton passes do."""
    backward = torch_passes.value_backward

    def lend(grad, kept, value, saved, projection, kept_is_edited, needs):
        grads = backward(grad, kept, value, saved, projection, kept_is_edited, needs)
        lendable = needs is KernelNeeds.ROW_SUMS and projection.is_removal_per_head
        return grads._replace(kernel_output=kept) if lendable else grads

    with mock.patch.object(torch_passes, "value_backward", lend):
        yield


def check_value_full():
    gpu.set_capability(BLACKWELL)
    edits = [{}, {"scales": (0.5, 1.5), "scope": "joint"}]
    for recipe, edit in itertools.product(RECIPES, edits):
        assert (errors(edited(FULL, **edit), recipe, **edit) < LIMITS).all()
    assert (errors(stock(), DelayedScaling) > LIMITS)[[0, 3]].all(), "a dropped edit must show"


def check_attention_gets_its_true_output_back():
    """In FP8, dO is no longer perpendicular to v. That shows where the edit removes most of the output."""
    gpu.set_capability(BLACKWELL)
    unedited = errors(stock(), Float8CurrentScaling, shared=4, **UNEDITED)
    with lending():
        found = errors(edited(FULL), Float8CurrentScaling, shared=4)
    assert (found < 1.1 * unedited)[1:].all()


def check_exclude_self_is_refused():
    with autocast(recipe=DelayedScaling(fp8_dpa=True)), pytest.raises(DirgeoError, match="FP8 attention"):
        edited(EXCLUDE_SELF)(*(x.bfloat16().requires_grad_() for x in inputs(64)))


def split_over_two_ranks(attention, exchange):
    attention.set_context_parallel_group(dist.group.WORLD, [0, 1], torch.cuda.Stream(), exchange)
    return attention


def value_full_under_context_parallelism():
    dist.init_process_group("gloo")
    gpu.set_capability(BLACKWELL)
    for recipe, exchange in itertools.product(RECIPES, ["a2a", "all_gather"]):
        attention = split_over_two_ranks(edited(FULL), exchange)
        assert (errors(attention, recipe, group=dist.group.WORLD) < LIMITS).all(), exchange


def the_unedited_ring_has_wrong_gradients():
    """In FP8, TE's ring never reads the buffer into which it receives dk and dv from the other ranks."""
    dist.init_process_group("gloo")
    gpu.set_capability(BLACKWELL)
    for recipe in RECIPES:
        found = errors(split_over_two_ranks(stock(), "p2p"), recipe, group=dist.group.WORLD, **UNEDITED)
        assert (found < LIMITS)[:2].all() and (found > 2 * LIMITS)[2:].all()
