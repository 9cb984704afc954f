"""Architectures train on a GPU as on a CPU, and graphs and sharding as in a plain run on the GPU."""

import json
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from tests.support.comparisons import Distance, distance
from tests.support.layouts import DISTRIBUTED, EVERYTHING, FULL_RECOMPUTE, MODELS, zero

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

# Large weights, so that a lost edit moves the loss. Graphs bring another generator, so the CPU draws them.
COMMON = "--transformer-impl local --init-method-std 0.08 --use-cpu-initialization --global-batch-size 4"
FULL = "--dirgeo-site value-full residual-attn"
EXCLUDE_SELF = "--dirgeo-site value-exclude-self residual-mlp"
SAVING, ON_CPU = "--save-interval 3 --save", {"CUDA_VISIBLE_DEVICES": ""}
FP32_LIMITS, SIXTEEN_BIT_LIMITS = Distance(1e-4, 1e-3, 1e-3), Distance(2e-2, 3e-2, 3e-2)

ARCHITECTURES = {
    "Llama": f"{MODELS['Llama']} {EVERYTHING} --dirgeo-log-interval 2",
    "experts": f"{MODELS['MoE']} {FULL}",
    "latent": f"{MODELS['latent']} {EXCLUDE_SELF}",
    "delta net": f"{MODELS['delta net']} --gdn-kernel-backend torch {EXCLUDE_SELF}",
    "MTP, recomputed": f"--bf16 {MODELS['MTP']} {FULL_RECOMPUTE} {EXCLUDE_SELF}",
    "windows and sinks": f"--bf16 --window-size 16,0 --softmax-type learnable {EXCLUDE_SELF}",
    "packed": f"--bf16 --dataloader-inter-document-masking --micro-batch-size 1 {EXCLUDE_SELF}",
    "fp16": f"--fp16 --loss-scale 1024 {DISTRIBUTED} {FULL}",
}
NEEDS_DEEPSPEED = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
WAYS_TO_RUN = [
    "--cuda-graph-impl local",
    "--cuda-graph-impl full_iteration --no-check-for-nan-in-loss-and-grad",
    "--use-torch-fsdp2",
    pytest.param(zero(2), id="ZeRO 2", marks=NEEDS_DEEPSPEED),
    pytest.param(zero(3, ("optimizer", "param")), id="ZeRO 3, offloaded", marks=NEEDS_DEEPSPEED),
]


def assert_follows(result, expected, flags, from_step=0):
    assert "backend: torch's fused attention on NVIDIA" in result.log
    rest = {tag: {s: x for s, x in curve.items() if s > from_step} for tag, curve in expected.curves.items()}
    found = distance(result, replace(expected, curves=rest))
    print(found)
    assert found.within(SIXTEEN_BIT_LIMITS if "--bf16" in flags or "--fp16" in flags else FP32_LIMITS)
    assert all(6 in result.geometry[tag] for tag in expected.geometry)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_cpus_run_goes_on_alike_on_a_gpu(launch, tmp_path, name):
    flags = f"{COMMON} {ARCHITECTURES[name]}"
    whole = launch(f"{flags} {SAVING}", tmp_path / "saved", **ON_CPU)
    assert_follows(launch(f"{flags} --ckpt-step 3 --load", tmp_path / "saved"), whole, flags, 3)


def test_a_branch_of_a_gpus_run_ramps_alike_on_both(launch, tmp_path):
    launch(f"{COMMON} --dirgeo-site none --exit-interval 3 {SAVING}", tmp_path / "trunk")
    branch = (
        f"{COMMON} --load {tmp_path / 'trunk'} --dirgeo-change-edit {FULL} --dirgeo-ramp-steps 2 {SAVING}"
    )
    assert_follows(launch(branch, tmp_path / "gpu"), launch(branch, tmp_path / "cpu", **ON_CPU), branch)


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_it_follows_a_plain_run_and_resumes(launch, tmp_path, way):
    if isinstance(way, dict):
        (tmp_path / "zero.json").write_text(json.dumps(way))
        way = f"--deepspeed --deepspeed_config {tmp_path / 'zero.json'}"
    flags = f"{COMMON} --bf16 --untie-embeddings-and-output-weights {EXCLUDE_SELF}"
    whole = launch(f"{flags} {way} {SAVING}", tmp_path / "saved")
    assert_follows(whole, launch(flags), flags)
    assert_follows(launch(f"{flags} {way} --ckpt-step 3 --load", tmp_path / "saved"), whole, flags, 3)
