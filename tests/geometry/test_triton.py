"""The Triton passes without a GPU: interpreted, compiled to machine code, and picked or passed over."""

import importlib
import itertools
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from megatron_ext.errors import DirgeoError
from megatron_ext.geometry import dispatch, torch_passes
from megatron_ext.geometry.projection import Diagonal, KernelNeeds, Projection, ValueGrads
from megatron_ext.geometry.qkv.passes import Norm, OwnGrads, Rotary
from megatron_ext.geometry.triton import passes, qkv_passes
from megatron_ext.qualify.speed import operation
from tests.support.kernel_checks import TwinRanks
from tests.support.triton_offline import compile_launches


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_interpreted_kernels_match_the_reference(marks):
    suite = Path(__file__).with_name("triton_interpreted.py")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", suite, "-m", marks, "-q", "--tb=short", "-p", "no:cacheprovider"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def value_site(heads, groups, dim, exclude_self, projection=operation.REMOVAL, dtype=torch.bfloat16):
    def call():
        qkv = torch.empty(64, 4, groups, heads // groups + 2, dim, dtype=dtype)
        query, key, value = qkv[..., :-2, :].flatten(2, 3), qkv[..., -2, :], qkv[..., -1, :]
        lse = torch.empty(4, heads, 64).permute(2, 0, 1)
        diagonal = Diagonal(query, key, lse, 0.1) if exclude_self else None
        edited, saved = passes.value_forward(query.contiguous(), value, projection, diagonal)
        grads = passes.value_backward(edited, edited, value, saved, projection, True, KernelNeeds.ROW_SUMS)
        passes.add_own_grads((query, key, value), grads, query, key, 0.1)

    return call


def residual_site(width, stream_dtype=torch.bfloat16):
    def call():
        update = torch.empty(64, 4, width, dtype=torch.bfloat16)
        tensors = update, update[0, 0], update.to(stream_dtype)
        result, saved = passes.residual_forward(*tensors, Projection(), True)
        passes.residual_backward(result, *tensors, saved, Projection(), True)

    return call


def fused_qkv(heads, groups, dim, site, rotated=None, norm=False, packed=False, dtype=torch.bfloat16):
    def call():
        mixed = torch.empty(*((256,) if packed else (64, 4)), heads + 2 * groups, dim, dtype=dtype)
        starts = (torch.empty(5, dtype=torch.int32), 2, 1) if packed else ()
        rotary = Rotary(torch.empty(64, rotated or dim), *starts)
        norms = Norm(*torch.empty(2, dim, dtype=dtype), 1e-5) if norm else None
        q, k, v, dots, before_norm = qkv_passes.split(mixed, groups, rotary, norms, site == "exclude-self")
        own = None
        if site == "exclude-self":
            own = OwnGrads(ValueGrads(q, v, q, dots.squeeze(-1)), q, k, 0.1)
        elif site == "full":
            sums = (torch.empty(*q.shape[:-1], 1),)
            grads = qkv_passes.value_backward(q, q, v, sums, Projection(), True, KernelNeeds.ROW_SUMS)
            own = OwnGrads(grads, None, None, 0)
        qkv_passes.join((q, k, v), own, rotary, norms, before_norm)
        if site == "exclude-self":
            diagonal = Diagonal(dots, dots.new_ones(()).expand(*v.shape[:-1], 1), dots.squeeze(-1), 0.1)
            passes.value_forward(q, v, Projection(), diagonal)

    return call


QUICK = {
    "1.4B full": value_site(16, 16, 128, False),
    "2.7B exclude-self": value_site(20, 20, 128, True),
    "1.4B residual": residual_site(2048),
}
SLOW = {
    "1.4B full, fused QKV": fused_qkv(16, 16, 128, "full"),
    "heads of 64, fused QKV": fused_qkv(18, 18, 64, "full"),
    "1.4B unedited, fused QKV": fused_qkv(16, 16, 128, None),
    "1.4B exclude-self, fused QKV": fused_qkv(16, 16, 128, "exclude-self"),
    "2.7B full, fused QKV with norms": fused_qkv(20, 20, 128, "full", norm=True),
    "grouped full, fused QKV, packed": fused_qkv(32, 8, 128, "full", packed=True),
    "grouped exclude-self, fused QKV with norms, packed": fused_qkv(
        32, 8, 128, "exclude-self", None, True, True
    ),
    "one group of 7, a quarter rotated, fp16": fused_qkv(7, 1, 128, "exclude-self", 32, dtype=torch.float16),
    "heads of 80, 32 rotated, fused QKV with norms": fused_qkv(32, 32, 80, "full", 32, norm=True),
    "grouped full": value_site(32, 8, 128, False),
    "grouped exclude-self": value_site(32, 8, 128, True),
    "grouped joint": value_site(32, 8, 128, True, Projection(joint=True)),
    "1.4B joint": value_site(16, 16, 128, True, Projection(joint=True)),
    "residual of 7,168": residual_site(7168),
    "1.4B exclude-self": value_site(16, 16, 128, True),
    "2.7B full": value_site(20, 20, 128, False),
    "2.7B joint": value_site(20, 20, 128, True, Projection(joint=True)),
    "2.7B residual": residual_site(2560),
    "fp32 stream": residual_site(2048, torch.float32),
    "groups of 7, heads of 72, fp16": value_site(28, 4, 72, True, dtype=torch.float16),
    "one group, across ranks": value_site(4, 1, 128, True, TwinRanks(joint=True, group="both")),
}


def targets():
    for case, capability in itertools.product(QUICK | SLOW, [80, 90, 100]):
        is_quick = case in QUICK or (case, capability) == ("1.4B full, fused QKV", 90)
        yield pytest.param(case, capability, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("case", "capability"), list(targets()))
def test_machine_code_is_vectorised_with_few_spills_and_no_atomics(case, capability):
    kernels = compile_launches((QUICK | SLOW)[case], capability)
    assert len(kernels) >= 2
    for kernel in kernels:
        # So that more programs fit on an SM, the backward has few registers and one load for each input.
        most_spilled, fewest_loads = (64, 3) if kernel.name == "backward" else (0, 4)
        assert kernel.stack_bytes <= most_spilled, kernel.name
        assert kernel.count(r"(ATOM|RED)G?\..*") == 0, kernel.name
        # 32-bit accesses remain, for the scalars that each head has.
        assert kernel.count(r"LDG.*\.128.*") >= fewest_loads, kernel.name
        assert kernel.count(r"LDG.*\.[US]16.*|STG.*\.([US]16|64).*") == 0, kernel.name
        # A norm's gain is one row that all tokens share, so it comes from the cache.
        assert kernel.count(r"LDG.*\.64.*") <= ("with norms" in case), kernel.name


def test_triton_is_picked_only_where_it_applies(monkeypatch):
    def picked(*tensors, major=9):
        with FakeTensorMode():
            fakes = [torch.empty(4, width, dtype=dtype, device=device) for width, dtype, device in tensors]
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "_triton_passes", passes)
            patch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
            return dispatch.passes_for(*fakes)

    usual = 128, torch.bfloat16, "cuda:0"
    assert picked(usual, (128, torch.float32, "cuda:0")) is passes
    assert picked(usual, major=7) is torch_passes
    assert picked(usual, (128, torch.float64, "cuda:0")) is torch_passes
    assert picked((passes.MAX_WIDTH + 1, torch.bfloat16, "cuda:0")) is torch_passes
    assert picked((128, torch.bfloat16, "cpu")) is torch_passes


def test_the_environment_can_force_the_torch_passes(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.delenv("DIRGEO_KERNELS", raising=False)
    assert dispatch._load_triton_passes() == (passes, None)
    monkeypatch.setenv("DIRGEO_KERNELS", "torch")
    assert dispatch._load_triton_passes() == (None, "DIRGEO_KERNELS is set to torch")
    monkeypatch.setenv("DIRGEO_KERNELS", "trition")
    with pytest.raises(DirgeoError, match="auto or torch"):
        dispatch._load_triton_passes()


@pytest.mark.parametrize("missing", ["the sub-package", "Triton"])
def test_a_copy_falls_back_to_torch(missing, tmp_path, monkeypatch):
    name = tmp_path.name
    left_out = ["__pycache__"] if missing == "Triton" else ["__pycache__", "triton"]
    shutil.copytree(
        Path(dispatch.__file__).parents[1], tmp_path / name, ignore=shutil.ignore_patterns(*left_out)
    )
    monkeypatch.syspath_prepend(tmp_path)
    if missing == "Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    copy = importlib.import_module(f"{name}.geometry.dispatch")
    assert "cannot be imported" in copy.why_not_triton(torch.ones(2))
    assert copy.passes_for(torch.ones(2)).__name__ == f"{name}.geometry.torch_passes"
