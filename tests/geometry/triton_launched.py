"""A repeated launch gives the driver the same bytes as Triton's own. test_triton_launch.py runs these.

The driver is a stand-in that runs no kernel: see tests/support/cuda_driver.py.
"""

import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from benchmarks import launch_time
from megatron_ext.geometry.projection import KernelNeeds, Projection
from megatron_ext.geometry.qkv.passes import Norm, OwnGrads, Rotary
from megatron_ext.geometry.triton import launch_cache, qkv_passes, tiles
from megatron_ext.qualify.speed import operation
from tests.support.cuda_driver import StandInDriver


@triton.jit
def probe(tiling, source, target, number, FLAG: tl.constexpr):
    """Does nothing, so that it compiles quickly. Triton specialises it like any other kernel."""


@triton.jit
def other_probe(tiling, source, target, number, FLAG: tl.constexpr):
    """The same arguments as `probe`."""


@pytest.fixture(scope="module")
def driver():
    return StandInDriver()


@pytest.fixture(autouse=True)
def forget_launches():
    launch_cache.known.clear()


def rows(*shape, dtype=torch.bfloat16, offset=0):
    shape = torch.Size(shape or (32, 2, 4, 16))
    return torch.empty(shape.numel() + offset, dtype=dtype)[offset:].view(shape)


def call(source=None, kernel=probe, groups=None, whole_tokens=False, number=0.5, flag=False, **target):
    """The arguments of `launch`, with new tensors."""
    source = rows() if source is None else source
    target = target.get("target", torch.empty(source.shape, dtype=source.dtype))
    program = tiles.Program(whole_tokens=whole_tokens)
    return kernel, source, source if groups is None else groups, program, source, target, number, flag


def repeated(driver, arguments):
    """What the driver gets from `launch`, which must not enter Triton's ordinary path."""
    with driver.recording() as launches, mock.patch.object(arguments[0], "run", side_effect=AssertionError):
        tiles.launch(*arguments)
    (launch,) = launches
    return launch


def ordinary(driver, arguments):
    with driver.recording() as launches:
        tiles.launch_through_triton(*arguments)
    (launch,) = launches
    return launch


def one_token(stride):
    return rows(1, 4, 16).as_strided((1, 4, 16), (stride, 16, 1))


def twice(x):
    return call(x, target=x)


# Each differs from another in one thing that the tiling or Triton's specialisation depends on.
CASES = {
    "usual": call,
    "another kernel": lambda: call(kernel=other_probe),
    "in place": lambda: twice(rows()),
    "fp16": lambda: call(target=rows(dtype=torch.float16)),
    "a table": lambda: call(target=rows(16)),
    "None": lambda: call(target=None),
    "address off by 8 bytes": lambda: call(target=rows(offset=4)),
    "address off by 16 bytes": lambda: call(target=rows(offset=8)),
    "transposed tokens": lambda: call(target=rows(2, 32, 4, 16).transpose(0, 1)),
    "strided columns": lambda: call(target=rows(32, 2, 4, 32)[..., ::2]),
    "fewer heads at the same strides": lambda: call(target=rows()[:, :, :2]),
    "more tokens": lambda: call(rows(64, 2, 4, 16)),
    "tokens that 16 does not divide": lambda: call(rows(33, 2, 4, 16)),
    "one token": lambda: call(one_token(256)),
    "a stride of 64 bits": lambda: call(one_token(2**35)),
    "three groups": lambda: call(rows(32, 2, 3, 16)),
    "whole tokens": lambda: call(rows(32, 2, 3, 16), whole_tokens=True),
    "grouped heads": lambda: call(groups=rows(32, 2, 2, 16)),
    "other heads": lambda: (probe, rows(32, 2, 8, 16), rows(), tiles.USUAL, rows(), rows(), 0.5, False),
    "a small program": lambda: (probe, rows(), rows(), tiles.SMALL, rows(), rows(), 0.5, False),
    "the flag": lambda: call(flag=True),
    "a flag that is a float": lambda: call(flag=0.5),
    "a flag that is another float": lambda: call(flag=1.5),
    **{
        f"the number {number}": lambda number=number: call(number=number)
        for number in (1.0, 1, True, 0.0, -0.0, 16, 17, 2**31)
    },
}


def test_no_launch_is_taken_for_another(driver):
    # Kept, so that the second launch cannot be right by having the first one's addresses.
    firsts = {name: make() for name, make in CASES.items()}
    for arguments in firsts.values():
        with driver.recording() as launches:
            tiles.launch(*arguments)
        assert len(launches) == 1
    functions = set()
    for name, make in CASES.items():
        arguments = make()
        expected = ordinary(driver, arguments)
        assert repeated(driver, arguments) == expected, name
        functions.add(expected.function)
    assert len(functions) > len(CASES) / 2  # so Triton does tell these cases apart


def test_the_driver_gets_the_values_in_the_kernels_order(driver):
    tiles.launch(*call(target=rows(32, 2, 8, 16)[:, :, :4]))
    source, target = rows(), rows(32, 2, 8, 16)[:, :, :4]
    launch = repeated(driver, call(source, target=target))
    # Strides count in units of 8 elements. Triton compiles in a column stride of 1.
    values = 64, 2, source.data_ptr(), 16, 8, 2, target.data_ptr(), 32, 16, 2, 0.5
    assert b"".join(launch.parameters[: len(values)]) == struct.pack("=iiQiiiQiiif", *values)
    assert (launch.grid, launch.block) == ((2, 1, 1), (128, 1, 1))


@pytest.mark.parametrize(
    "site", [pytest.param(s, marks=[] if s == "residual" else pytest.mark.slow) for s in launch_time.SITES]
)
def test_the_real_kernels(driver, site):
    firsts = launch_time.launches_of(site, "cpu")
    assert len(firsts) >= 2
    for arguments in firsts:
        tiles.launch(*arguments)
    for arguments in launch_time.launches_of(site, "cpu"):
        assert repeated(driver, arguments) == ordinary(driver, arguments)


@pytest.mark.slow
def test_the_kernels_of_the_fused_qkv_path(driver):
    """Unlike the others, they take tables, which have no tokens."""

    def launches():
        with mock.patch.object(qkv_passes, "launch") as launch:
            rotary = Rotary(torch.empty(32, 16), torch.empty(3, dtype=torch.int32))
            norm = Norm(rows(16), rows(16), 1e-5)
            q, k, v, sums, before_norm = qkv_passes.split(rows(32, 6, 16), 2, rotary, norm, True)
            grads = qkv_passes.value_backward(q, q, v, (sums,), Projection(), True, KernelNeeds.ROW_SUMS)
            qkv_passes.join((q, k, v), OwnGrads(grads, None, None, 0), rotary, norm, before_norm)
        return [call.args for call in launch.call_args_list]

    firsts = launches()
    assert len(firsts) == 3
    for arguments in firsts:
        tiles.launch(*arguments)
    for arguments in launches():
        assert repeated(driver, arguments) == ordinary(driver, arguments)


def test_the_scales_of_a_ramp_all_run_one_compiled_kernel(driver):
    functions, parameters = set(), set()
    for scale in (1.0, 0.75, 0.5):
        with mock.patch.object(operation, "REMOVAL", Projection(scale)):
            launches = [ordinary(driver, x) for x in launch_time.launches_of("residual", "cpu")]
        functions.add(tuple(launch.function for launch in launches))
        parameters.add(tuple(x for launch in launches for x in launch.parameters if len(x) == 4))
    assert (len(functions), len(parameters)) == (1, 3)


def test_three_token_dimensions_merge_and_a_copy_lives_until_the_launch(driver):
    tiles.launch(*call())
    source, target = rows(4, 8, 2, 4, 16), rows(4, 8, 2, 4, 16)
    merged = call(source.flatten(0, 1), target=target.flatten(0, 1))
    assert repeated(driver, call(source, target=target)) == ordinary(driver, merged)

    source, target = (rows(8, 4, 2, 4, 16).transpose(0, 1) for _ in range(2))
    parameters = repeated(driver, call(source, target=target)).parameters
    addresses = {int.from_bytes(parameters[index], "little") for index in (2, 6)}
    assert len(addresses - {source.data_ptr(), target.data_ptr()}) == 2


@pytest.mark.parametrize(("tokens", "wrong"), [((32, 2), (16, 2)), ((4, 8, 2), (8, 4, 2))])
def test_a_tensor_with_other_tokens_is_refused_after_a_right_one(driver, tokens, wrong):
    tiles.launch(*call(rows(*tokens, 4, 16)))
    with pytest.raises(ValueError, match="tokens"):
        tiles.launch(*call(rows(*tokens, 4, 16), target=rows(*wrong, 4, 16)))


def test_each_launch_goes_to_the_current_stream(driver, monkeypatch):
    """As under the capture of a CUDA graph, and on autograd's thread."""
    tiles.launch(*call())
    monkeypatch.setattr(driver, "stream", 77)
    assert repeated(driver, call()).stream == 77
    with ThreadPoolExecutor() as thread:
        assert thread.submit(repeated, driver, call()).result().stream == 77


def test_each_device_gets_its_own_machine_code(driver, monkeypatch):
    class OnSecondGpu(torch.Tensor):
        def get_device(self):
            return 1

    @contextmanager
    def device_of(x):
        with mock.patch.object(driver, "device", max(0, x.get_device())):
            yield

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_stream", lambda device: 10 + device)
    here, there = call(), twice(rows().as_subclass(OnSecondGpu))
    for arguments in (here, there):
        tiles.launch(*arguments)
    first, second = repeated(driver, here), repeated(driver, there)
    assert (first.stream, second.stream) == (10, 11) and first.function != second.function

    # Only Triton's own path asks the driver whether it can reach a tensor.
    with pytest.raises(AssertionError):
        repeated(driver, call(target=rows().as_subclass(OnSecondGpu)))


def test_a_profilers_hook_sees_a_repeated_launch(driver):
    tiles.launch(*call())
    hook, hooks = mock.Mock(), triton.knobs.runtime.launch_enter_hook
    hooks.add(hook)
    repeated(driver, call())
    hooks.remove(hook)
    assert hook.call_args.args[0].get()["name"] == "probe"


def test_no_tensor_is_kept_alive(driver):
    for _ in range(2):
        arguments = call()
        tensors = [weakref.ref(x) for x in arguments if isinstance(x, torch.Tensor)]
        tiles.launch(*arguments)
        del arguments
        gc.collect()
        assert launch_cache.known and all(tensor() is None for tensor in tensors)


def test_changing_token_counts_fill_no_memory(driver):
    packed = rows(16 * 3 * launch_cache.MAX_LAUNCHES, 1, 1)
    for tokens in range(16, len(packed), 16):
        tiles.launch(*twice(packed[:tokens]))
        assert len(launch_cache.known) <= launch_cache.MAX_LAUNCHES
    arguments = twice(packed[:tokens])
    assert repeated(driver, arguments) == ordinary(driver, arguments)
