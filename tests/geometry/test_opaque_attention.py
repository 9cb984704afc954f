"""A value edit around an attention whose autograd code is not ours, on the torch passes."""

import gc
import weakref

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from megatron_ext.errors import DirgeoError
from megatron_ext.geometry import torch_passes
from megatron_ext.geometry.opaque_attention import edit_around
from megatron_ext.geometry.projection import KernelNeeds, Projection
from tests.support.kernel_checks import EXCLUDE_SELF, FULL, around, flash_attention, with_clamped_values
from tests.support.numerics import SCALE, assert_matches, dense, random_qkv, with_grads

SITES = [FULL, EXCLUDE_SELF]


def edited(site, scales=(0, 1), scope="head", **options):
    return around(site, Projection(*scales, joint=scope == "joint"), torch_passes, **options)


@pytest.mark.parametrize("scope", ["head", "joint"])
@pytest.mark.parametrize("site", SITES)
def test_matches_the_reference(site, scope):
    for scales in [(0, 1), (0, 0), (0.5, 0), (-1, 2), (3, 0.7)]:
        settings = site, scales, scope
        assert_matches(edited(*settings), dense(*settings), with_clamped_values(), torch.float64)


def torchs_own(q, k, v):
    by_head = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(
        *by_head, None, 0, True, scale=SCALE, enable_gqa=True
    )
    return output.permute(2, 0, 1, 3).flatten(-2)


def trimmed(q, k, v):
    """Returns a part of the tensor that it saves."""
    padded = torch.nn.functional.pad(v, (0, 0, 0, 0, 0, 1))
    return flash_attention(*(torch.cat([x, x[:, :1]], 1) for x in (q, k)), padded)[:, :-1]


class BatchFirst(torch.autograd.Function):
    """Saves `[batch, sequence, ...]` copies, the keys' ahead of the values', as flash-attn does."""

    @staticmethod
    def forward(ctx, *qkv):
        ctx.save_for_backward(*qkv)
        return flash_attention(*(x.transpose(0, 1) for x in qkv)).clone()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            qkv = [x.detach().requires_grad_() for x in ctx.saved_tensors]
            return torch.autograd.grad(flash_attention(*(x.transpose(0, 1) for x in qkv)), qkv, grad)


ATTENTIONS = {
    "saves batch-first copies": lambda *qkv: BatchFirst.apply(*(x.transpose(0, 1).contiguous() for x in qkv)),
    "saves a permuted view": torchs_own,
    "saves no output": lambda *qkv: dense(None)(*qkv).flatten(-2),
    "saves a copy": lambda *qkv: flash_attention(*qkv).clone(),
    "saves more than it returns": trimmed,
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_value_full_is_right_whatever_attention_saves(attention, batch):
    for scales in [(0, 1), (0.5, 1.5)]:
        fast = edited(FULL, scales, attention=ATTENTIONS[attention])
        assert_matches(fast, dense(FULL, scales), random_qkv(9, batch=batch), torch.float64)


def test_exclude_self_refuses_an_attention_whose_output_it_cannot_replace():
    with pytest.raises(DirgeoError, match="does not save its output"):
        with_grads(edited(EXCLUDE_SELF, attention=ATTENTIONS["saves a copy"]), random_qkv(3))


def test_an_unknown_attention_keeps_its_output_untouched():
    outputs = []

    def attention(*qkv):
        outputs.append(flash_attention(*qkv))
        return outputs[0]

    inputs = random_qkv(5)
    edited(FULL, attention=attention, needs=KernelNeeds.OUTPUT)(*inputs)
    assert torch.equal(outputs[0], flash_attention(*inputs))


@pytest.mark.parametrize("site", SITES)
def test_under_offloading_and_recomputation(site):
    def offloaded(*qkv):  # the same values come back with other strides
        with saved_tensors_hooks(lambda x: x.transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)):
            return edited(site)(*qkv)

    def recomputed(reentrant):
        def function(*qkv):
            leaves = [x.detach().requires_grad_() for x in qkv]
            checkpoint(edited(site), *leaves, use_reentrant=reentrant).square().sum().backward()
            return [x.grad for x in leaves]

        return function

    inputs = random_qkv(9)
    assert_matches(offloaded, dense(site), inputs, torch.float64)
    leaves = [x.clone().requires_grad_() for x in inputs]
    expected = list(torch.autograd.grad(dense(site)(*leaves).square().sum(), leaves))
    for reentrant in (False, True):
        torch.testing.assert_close(recomputed(reentrant)(*inputs), expected)


@pytest.mark.parametrize("site", SITES)
def test_without_gradients_and_with_cached_keys(site):
    q, k, v = random_qkv(9)
    with torch.no_grad():
        torch.testing.assert_close(edited(site)(q, k, v), dense(site)(q, k, v))
    assert not edited(site)(q, k, v).requires_grad
    fast, plain = edited(site), dense(site)
    assert_matches(
        lambda q, k, v: fast(q[-2:], k, v), lambda *qkv: plain(*qkv)[-2:], (q, k, v), torch.float64
    )


def test_a_parameter_inside_attention_gets_its_gradient():
    def with_temperature(function):
        return lambda q, k, v, t: function(q, k, v, lambda q, k, v: flash_attention(q * t, k, v))

    fast = with_temperature(lambda q, k, v, attend: edit_around(attend, q, k, v, Projection()))
    inputs = *random_qkv(9), torch.tensor([1.5], dtype=torch.float64)
    assert_matches(fast, lambda q, k, v, t: dense(FULL)(q * t, k, v).flatten(-2), inputs, torch.float64)


@pytest.mark.parametrize(("scales", "scope"), [((0, 1), "head"), ((0.5, 1.5), "joint")])
@pytest.mark.parametrize("site", SITES)
def test_each_tensor_is_saved_once_and_the_unedited_output_never(site, scales, scope):
    q, k, v = (x.requires_grad_() for x in random_qkv(16, dim=32))
    kept = []
    with saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        result = edited(site, scales, scope)(q, k, v)
    large = [x.data_ptr() for x in kept if x.size(-1) == 32]
    assert sorted(large) == sorted(x.data_ptr() for x in (q, k, v, result))


@pytest.mark.parametrize("ending", ["backward", "no backward", "an error"])
@pytest.mark.parametrize("site", SITES)
def test_memory_is_freed_without_the_garbage_collector(site, ending):
    storages = []

    def attention(q, k, v):
        output = flash_attention(q, k, v)
        storages.extend(weakref.ref(x.untyped_storage()) for x in (q, output))
        if ending == "an error":
            raise MemoryError
        return output

    gc.disable()
    try:
        q, k, v = (x.requires_grad_() for x in random_qkv(5))
        try:
            loss = edited(site, attention=attention)(2 * q, k, v).sum()
        except MemoryError:
            loss = None
        if ending == "backward":
            loss.backward()  # the graph lives on, as when a loss is kept for logging
        else:
            del loss
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()
