"""The verdicts on speed, which only a GPU reaches, from made-up timings."""

import argparse
import math
import time

import pytest
import torch

from benchmarks import operation, timing, traffic
from benchmarks.qualify import speed
from benchmarks.qualify.checks import Context, Status

GPU, CPU = (Context(device, math.inf, None) for device in ("cuda", "cpu"))


def timed(ratio=1.0, peak_bytes=1000, rounds=15):
    return timing.Timing(timing.Spread(*[700 * ratio] * 3), timing.Spread(*[ratio] * 3), peak_bytes, rounds)


@pytest.mark.parametrize(
    ("context", "name", "edited", "status"),
    [
        (GPU, "value-full", timed(1.019), Status.PASSED),
        (GPU, "value-full", timed(1.021), Status.MISSED),
        (GPU, "value-exclude-self", timed(1.036), Status.PASSED),
        (GPU, "value-exclude-self", timed(1.038), Status.MISSED),
        (GPU, "value-full", timed(1.0, rounds=4), Status.NOT_MEASURED),
        (GPU, "residual-mlp", timed(2.0), Status.MEASURED),
        (CPU, "value-full", timed(2.0), Status.MEASURED),
    ],
)
def test_step_time(context, name, edited, status):
    assert speed.step_time(context, name, edited, timed()).status == status


@pytest.mark.parametrize(("peak_bytes", "status"), [(1009, Status.PASSED), (1011, Status.MISSED)])
def test_step_memory(peak_bytes, status):
    assert speed.step_memory(GPU, "value-full", timed(peak_bytes=peak_bytes), timed()).status == status


@pytest.mark.parametrize(
    ("baseline", "ratio", "status"),
    [
        ("a copy", 1.24, Status.PASSED),
        ("a copy", 1.26, Status.MISSED),
        ("torch.compile", 0.99, Status.PASSED),
        ("torch.compile", 1.01, Status.MISSED),
    ],
)
def test_kernels(baseline, ratio, status, monkeypatch):
    monkeypatch.setattr(speed, "_time_beside", lambda *unused: (timed(), timed(ratio), 10**9))
    assert speed.kernels(GPU)[f"value-full against {baseline}"]().status == status


@pytest.mark.parametrize("site", operation.TRAFFIC)
def test_the_copy_moves_the_bytes_that_the_kernels_move(site, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    variants = operation.variants(site, "grouped", 1, torch.bfloat16, "cpu")
    for name in (operation.OURS, operation.COPY):
        with traffic.counting(unit=32 * 128 * 2) as counter:
            variants[name]()
        assert counter.rows == operation.bytes_per_token(site, "grouped", torch.bfloat16), name


def test_timing_keeps_its_first_rounds_at_a_deadline():
    options, variants = argparse.Namespace(device="cpu", rounds=4), {"work": lambda: sum(range(10**5))}
    assert timing.compare("", variants, options)["work"].rounds == 4
    assert timing.compare("", variants, options, time.monotonic())["work"].rounds == 2
