"""The Triton passes and torch's CUDA attention kernels on a real GPU."""

import pytest
import torch

from megatron_ext.geometry import torch_passes
from megatron_ext.geometry.dispatch import passes_for
from megatron_ext.geometry.functional import edit_residual, edit_value
from megatron_ext.geometry.projection import Projection
from megatron_ext.geometry.torch_attention import CudaEfficient, CudaFlash, causal_mask, torch_kernel
from megatron_ext.geometry.triton import passes
from tests.support import kernel_checks, qkv_checks
from tests.support.kernel_checks import EXCLUDE_SELF, FULL, attend, randn
from tests.support.numerics import SCALE, assert_matches, dense, random_qkv, with_grads

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

DEVICE = "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class TestPasses(kernel_checks.PassesChecks):
    device = DEVICE


class TestQKV(qkv_checks.QKVChecks):
    device = DEVICE


def test_triton_is_picked():
    assert passes_for(torch.ones(4, 8, device=DEVICE)) is passes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("site", [None, FULL, EXCLUDE_SELF])
@pytest.mark.parametrize(
    ("length", "heads", "groups", "dim"),
    [(1, 4, 2, 32), (33, 6, 2, 20), (257, 2, 2, 64), (65, 4, 1, 128), (17, 2, 1, 200)],
)
def test_cuda_attention_matches_the_reference(length, heads, groups, dim, site, dtype):
    """On the torch passes, so that a failure here is the attention kernel's."""
    q, k, v = random_qkv(length, heads, groups, dim)
    kernel = torch_kernel(q.to(DEVICE, dtype), k, SCALE)
    assert isinstance(kernel, CudaEfficient if dtype == torch.float32 or dim == 200 else CudaFlash)
    fast = attend(site, Projection() if site else None, passes=torch_passes)
    shrink = (8 / dim) ** 0.5  # dot products of the size that the tolerances were set for
    assert_matches(fast, dense(site), (q * shrink, k, v * shrink), dtype, DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_cuda_attention_with_masks_caches_and_misaligned_views(dtype):
    def check(fast, plain, inputs):
        assert_matches(fast, plain, inputs, dtype, DEVICE)

    fast, plain = attend(EXCLUDE_SELF, Projection()), dense(EXCLUDE_SELF)
    window = causal_mask(37, 37, torch.device("cpu"), window=5)
    check(attend(EXCLUDE_SELF, Projection(), window), dense(EXCLUDE_SELF, visible=window), random_qkv(37))
    for n in (1, 4):
        check(lambda q, k, v, n=n: fast(q[-n:], k, v), lambda *qkv, n=n: plain(*qkv)[-n:], random_qkv(33))
    check(
        lambda x: fast(*x[..., 3:].chunk(3, -1)),
        lambda x: plain(*x[..., 3:].chunk(3, -1)),
        [randn(19, 2, 4, 3 + 3 * 16)],
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_that_sees_nothing_stays_finite(dtype):
    visible = causal_mask(9, 9, torch.device("cpu"))
    visible[:, :3] = False
    inputs = [x.to(DEVICE, dtype) for x in random_qkv(9)]
    assert all(x.isfinite().all() for x in with_grads(attend(EXCLUDE_SELF, Projection(), visible), inputs))


@pytest.mark.parametrize("heads", [16, 20], ids=["1.4B", "2.7B"])
@pytest.mark.parametrize("site", ["head", "joint", "residual"])
def test_full_size_runs_match_torch_and_repeat_bit_for_bit(site, heads):
    def edit(each):
        if site == "residual":
            return lambda y, z: edit_residual(y.flatten(2), z.flatten(2), Projection(), passes=each)
        return lambda o, v: edit_value(o, v, Projection(joint=site == "joint"), each)

    inputs = [randn(2048, 2, heads, 128, seed=seed).to(DEVICE, torch.bfloat16) for seed in (0, 1)]
    results = with_grads(edit(passes), inputs)
    torch.testing.assert_close(results, with_grads(edit(torch_passes), inputs))
    torch.testing.assert_close(results, with_grads(edit(passes), inputs), rtol=0, atol=0)


def test_a_cuda_graph_captures_forward_and_backward():
    """A capture fails if anything waits for the GPU."""
    function = attend(EXCLUDE_SELF, Projection(joint=True))
    first, second = ([x.to(DEVICE, torch.bfloat16) for x in random_qkv(64, dim=32, seed=s)] for s in (0, 1))
    graphed = torch.cuda.make_graphed_callables(function, tuple(x.requires_grad_() for x in first))
    torch.testing.assert_close(with_grads(graphed, second), with_grads(function, second))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", kernel_checks.COMPILE_CASES)
def test_compiles_without_a_graph_break(case, dynamic):
    with kernel_checks.lone_rank("nccl") as group:
        kernel_checks.check_compiles_whole(case, DEVICE, "inductor", dynamic, group)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current_one():
    assert_matches(attend(FULL, Projection()), dense(FULL), random_qkv(9), torch.float32, "cuda:1")
