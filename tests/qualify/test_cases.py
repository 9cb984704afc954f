"""The measures of error find what they are for. CUDA graphs and cuDNN are CPU stand-ins here."""

from dataclasses import replace

import pytest
import torch

from megatron_ext import Edit
from megatron_ext.geometry import torch_passes
from megatron_ext.qualify.correctness import cases
from megatron_ext.qualify.correctness.cases import TORCH, TORCH_CUDNN, Case
from megatron_ext.qualify.correctness.torch_cudnn import CudnnKernel
from tests.qualify.cudnn_stand_in import cudnn_attention
from tests.support.on_te.cuda_graphs import cuda_graphs

SITES = ["value-full", "value-exclude-self", "residual-attn"]
LOOSEST_LIMIT = 3e-2  # bf16's


def case_of(site, backend=TORCH):
    return Case(backend, "cpu", torch.float32, Edit(site), "grouped")


@pytest.mark.parametrize("site", SITES)
def test_one_unedited_token_among_a_gpus_many_is_found(site, monkeypatch):
    monkeypatch.setitem(cases.LENGTHS, "cpu", 256)
    case = case_of(site)
    inputs = case.inputs()
    expected, results = case.expected(inputs), case.solver()(*inputs)
    assert cases.relative_error(results, expected) < 1e-5
    results[0][-1, -1] = replace(case, edit=Edit(site, parallel_scale=1)).solver()(*inputs)[0][-1, -1]
    assert cases.relative_error(results, expected) > LOOSEST_LIMIT
    results[1][0, 0, 0] = torch.nan
    assert cases.relative_error(results, expected) == torch.inf


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("site", SITES[:2])
def test_the_cudnn_kernel_on_a_stand_in(site, wrapped):
    with cudnn_attention():
        assert cases.eager_error(replace(case_of(site, TORCH_CUDNN), wrapped=wrapped)) < 1e-5


def test_the_cudnn_kernel_fits_torchs_own_shapes():
    query, key = (torch.empty(75, 3, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (18, 6))
    output, lse, state = CudnnKernel(0.1).forward(query, key, key)
    assert (output.shape, lse.shape) == (query.shape, (75, 3, 18))
    assert output.is_contiguous()  # or else the in-place edit would not be what is checked
    grads = CudnnKernel(0.1).backward(output, query, key, key, output, state)
    assert [x.shape for x in grads] == [query.shape, key.shape, key.shape]


@pytest.mark.parametrize("reads_output", [False, True])
def test_a_backward_that_reads_more_of_its_output_is_found(reads_output):
    with cudnn_attention(reads_output):
        error = cases.substituted_output_error(case_of("none", TORCH_CUDNN))
    assert error > LOOSEST_LIMIT if reads_output else error < 1e-5


@pytest.mark.parametrize(("site", "wrapped"), [*((site, False) for site in SITES), ("value-full", True)])
def test_a_replay_follows_new_inputs(site, wrapped):
    with cuda_graphs():
        assert cases.graph_error(replace(case_of(site), wrapped=wrapped)) < 1e-5


def test_a_launch_that_escapes_the_capture_is_found(monkeypatch):
    real = torch_passes.residual_backward

    def on_another_stream(*arguments):
        with torch.utils._python_dispatch._disable_current_modes():
            return real(*arguments)

    monkeypatch.setattr(torch_passes, "residual_backward", on_another_stream)
    with cuda_graphs():
        assert cases.eager_error(case_of("residual-attn")) < 1e-5
        assert cases.graph_error(case_of("residual-attn")) > LOOSEST_LIMIT
