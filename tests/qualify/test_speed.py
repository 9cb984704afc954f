"""The verdicts on speed, which only a GPU reaches, from made-up timings."""

import json
import math
import pkgutil
import time
from types import SimpleNamespace

import pytest
import torch

from megatron_ext.cli.shared import console
from megatron_ext.qualify.report import Report
from megatron_ext.qualify.speed import operation, targets, timing
from megatron_ext.qualify.speed.step import EDITS, STOCK, Variant
from megatron_ext.qualify.stages import STAGES, Context, Status
from tests.support.on_te.releases import CI_RELEASE
from tests.support.ranks import on_ranks

GPU, CPU = (Context(device, math.inf, None) for device in ("cuda", "cpu"))


def timed(ratio=1.0, peak_bytes=1000, rounds=15):
    spreads = timing.Spread(*[700 * ratio] * 3), timing.Spread(*[ratio] * 3)
    return timing.Timing(*spreads, peak_bytes, rounds, (700 * ratio,) * rounds)


def steps(edited, unedited=0.98, plain=1.5, peak_bytes=1000, rounds=15):
    """Times over stock Megatron's: of any edit and of `none` on the fused path, and of all on the plain."""
    timings = {STOCK: timed(rounds=rounds)}
    for name in EDITS:
        timings[Variant(name, "plain")] = timed(plain, rounds=rounds)
        timings[Variant(name, "fused")] = timed(unedited if name == "none" else edited, peak_bytes, rounds)
    return timings


@pytest.mark.parametrize(
    ("context", "name", "timings", "status"),
    [
        (GPU, "time, value-full", steps(1.009), Status.PASSED),
        (GPU, "time, value-full", steps(1.011), Status.MISSED),
        (GPU, "time, value-full", steps(1.011, plain=1.009), Status.PASSED),
        (GPU, "time, value-exclude-self", steps(1.019), Status.PASSED),
        (GPU, "time, value-exclude-self", steps(1.021), Status.MISSED),
        (GPU, "time, value-full", steps(1.0, rounds=4), Status.NOT_MEASURED),
        (GPU, "time, residual-mlp", steps(1.4), Status.MEASURED),
        (CPU, "time, value-full", steps(1.4), Status.MEASURED),
        (GPU, "peak memory, value-full", steps(1.0, peak_bytes=1009), Status.PASSED),
        (GPU, "peak memory, value-full", steps(1.0, peak_bytes=1011), Status.MISSED),
    ],
)
def test_a_step_is_judged_against_stock_megatron_on_the_faster_path(context, name, timings, status):
    assert (
        targets.step_checks(context, timings, "1.4B", "H100", 7e14)[f"1.4B step's {name}"]().status == status
    )


def test_without_te_a_step_is_compared_with_none_and_not_judged():
    timings = {Variant(name, "plain"): timed(1.03, 1030) for name in EDITS} | {
        Variant("none", "plain"): timed()
    }
    results = [check() for check in targets.step_checks(GPU, timings, "1.4B", "H100", 7e14).values()]
    assert {result.status for result in results} == {Status.MEASURED}
    assert "targets need Transformer Engine" in results[0].detail
    assert all(result.detail.startswith("+3.0%") and "`none`" in result.detail for result in results[1:])


@pytest.mark.parametrize(("plain", "path", "overhead"), [(1.5, "fused", 0.25), (0.9, "plain", 0)])
def test_the_report_names_the_path_and_the_overhead_over_none_on_it(tmp_path, plain, path, overhead):
    report = Report(tmp_path, ["step"], console)
    report.machine = {"gpu": "H100", "kernels": "Triton's", "versions": {"transformer-engine": "2.19.0"}}
    for name, check in targets.step_checks(GPU, steps(1.0, 0.8, plain), "1.4B", "H100", 7e14).items():
        report.record("step", name, check())
    stored = json.loads(report.json_path.read_text())
    sites = "value-full", "value-exclude-self", "residual-attn", "residual-mlp"
    assert stored["overhead"] == pytest.approx(dict.fromkeys(sites, overhead))
    assert stored["flops_per_second"] == pytest.approx(1e15 / (0.8 if path == "fused" else plain))
    assert stored["device"] == "H100, 1.4B model"
    assert f"Train with --dirgeo-qkv-path {path}" in report.table_path.read_text()


@pytest.mark.parametrize(
    ("baseline", "ratio", "status"),
    [
        ("a copy", 1.24, Status.PASSED),
        ("a copy", 1.26, Status.MISSED),
        ("torch.compile", 1.01, Status.PASSED),
        ("torch.compile", 1.03, Status.MISSED),
    ],
)
def test_kernels(baseline, ratio, status, monkeypatch):
    monkeypatch.setattr(targets, "_time_beside", lambda *unused: (timed(), timed(ratio), 10**9))
    assert targets.kernels(GPU)[f"value-full against {baseline}"]().status == status


def test_each_copy_moves_the_bytes_that_its_kernels_move():
    def count():
        from benchmarks import traffic

        torch.compile = lambda function, **options: function
        problem = "grouped", 1, torch.bfloat16, "cpu"
        cases = {
            site: (
                operation.variants(site, *problem),
                operation.bytes_per_token(site, "grouped", torch.bfloat16),
            )
            for site in operation.TRAFFIC | operation.JOINT_TRAFFIC
        }
        for site, (variants, moved) in {**cases, "QKV": operation.qkv_variants(*problem)}.items():
            for name in (operation.OURS, operation.COPY):
                with traffic.counting(SimpleNamespace(unit=32 * 128 * 2, angles=None)) as counter:
                    variants[name]()
                copied = counter.rows + counter.scalars * (name == operation.COPY)  # the copy is in fp32
                assert copied == moved, (site, name, copied, moved)

    on_ranks(count, te=CI_RELEASE)


def on_the_stand_in(stage, folder):
    """The results of one stage's checks, with no supervisor."""

    def run():
        (chosen,) = (each for each in STAGES if each.name == stage)
        checks = pkgutil.resolve_name(chosen.function)(Context("cpu", math.inf, folder), *chosen.arguments)
        return {name: check() for name, check in checks.items() if "memory" not in name}

    return on_ranks(run, te=CI_RELEASE)[0]


@pytest.mark.slow
def test_the_step_is_timed_in_stock_megatron_and_on_both_paths(tmp_path):
    timed = on_the_stand_in("step", tmp_path)["the path to use"].values["timings"]
    assert set(timed) == {
        "stock Megatron",
        *(f"{x}, {path} path" for x in EDITS for path in ("plain", "fused")),
    }


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["qkv-path", "train-other-sites"])
def test_the_stages_on_the_fused_path_pass(tmp_path, stage):
    results = on_the_stand_in(stage, tmp_path)
    assert {result.status for result in results.values()} == {Status.PASSED}, results


def test_timing_keeps_its_first_rounds_at_a_deadline():
    variants = {"work": lambda: sum(range(10**5))}
    assert timing.compare(variants, "cpu", 4)["work"].rounds == 4
    assert timing.compare(variants, "cpu", 4, time.monotonic())["work"].rounds == 2
