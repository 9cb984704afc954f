"""Time the edit's kernels, their launches and a whole training step, and judge them against the targets.

Targets apply on a GPU alone. On a CPU the same code runs at small shapes, and only reports its figures.
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from ...versions import version_of
from ..correctness.cases import capture
from ..stages import Checks, Context, Result, Status, Unavailable
from . import operation, timing
from .step import EDITS, STOCK, Variant, flags_of, step_call, step_flops, variants, with_model

COPY_BANDWIDTH_TARGET = 0.8
COMPILED_TIME_TARGET = 1.02
"""A tie passes. At two sites, `torch.compile` moves the same bytes, and both run at the memory's speed."""
STEP_TIME_TARGETS = {"value-full": 0.01, "value-exclude-self": 0.02}
"""The share that an edit may add to stock Megatron's step, on the faster path."""
MEMORY_TARGETS = dict.fromkeys(["value-full", "value-exclude-self"], 0.01)
MIN_ROUNDS = 5
"""With fewer, a median is too noisy to compare with a target."""
QKV = "the fused QKV path"
WITHOUT_TE = "The other path and the step's targets need Transformer Engine"
FEW_TOKENS = 64
"""So few that a GPU is always ahead of the host."""

type Timings = Mapping[Variant, timing.Timing]


def kernels(context: Context) -> Checks:
    """Time each kernel against a memory copy and against `torch.compile`.

    Compiling is slow and may fail, so the comparisons with a copy come first.
    """
    checks: Checks = {}
    for site in (QKV, *operation.TRAFFIC):
        checks[f"{site} against a copy"] = partial(_against_a_copy, context, site, "1.4B")
        # Grouped heads have more arithmetic for each byte, and a wide row takes more registers.
        shape = "wide" if site == "residual" else "grouped"
        if context.on_gpu:
            checks[f"{site}, {shape}, against a copy"] = partial(_against_a_copy, context, site, shape)
    for site in operation.TRAFFIC:
        checks[f"{site} against torch.compile"] = partial(_against_torch_compile, context, site)
    for site in operation.JOINT_TRAFFIC:
        checks[f"{site}, against a copy"] = partial(_against_a_copy, context, site, "1.4B")
    return checks


def launches(context: Context) -> Checks:
    if not context.on_gpu:
        raise Unavailable("needs a GPU")

    def check(site: str) -> Result:
        call = operation.variants(site, "1.4B", FEW_TOKENS, torch.bfloat16, context.device)[operation.OURS]
        (timed,) = timing.compare({site: call}, context.device, MIN_ROUNDS, context.deadline).values()
        microseconds = 1e3 * timed.milliseconds.median
        detail = f"{microseconds:.0f} µs for one layer's forward and backward pass"
        return Result(Status.MEASURED, detail, {"microseconds": microseconds})

    return {f"the host's time, {site}": partial(check, site) for site in operation.TRAFFIC}


def step(context: Context) -> Checks:
    shape, rounds = ("1.4B", 20) if context.on_gpu else ("tiny", MIN_ROUNDS)

    def measure(launched: Any) -> tuple[Timings, float]:
        built = variants(launched)
        if not version_of("transformer-engine"):
            # Megatron's own attention then builds a T×T matrix, and any edit would seem to save time.
            del built[STOCK]
        calls = {variant: step_call(launched, layers) for variant, layers in built.items()}
        return timing.compare(calls, context.device, rounds, context.deadline), step_flops()

    device = torch.cuda.get_device_name() if context.on_gpu else "a CPU"
    timings, flops = with_model(flags_of(shape), measure)
    return step_checks(context, timings, shape, device, flops)


def step_checks(context: Context, timings: Timings, shape: str, device: str, flops: float) -> Checks:
    path = faster_path(timings)
    checks: Checks = {"the path to use": partial(_advice, timings, path, f"{device}, {shape} model", flops)}
    for quantity, check in ("time", step_time), ("peak memory", step_memory):
        for name in list(EDITS)[1:]:
            checks[f"{shape} step's {quantity}, {name}"] = partial(check, context, timings, name, path)
    return checks


def faster_path(timings: Timings) -> str:
    """The path on which the edits that have a target take least time together."""
    paths = dict.fromkeys(variant.path for variant in timings if variant.path)
    return min(
        paths, key=lambda path: sum(timings[Variant(name, path)].ratio.median for name in STEP_TIME_TARGETS)
    )


def _advice(timings: Timings, path: str, device: str, flops: float) -> Result:
    """Report the path to use, and each edit's overhead on it.

    The report copies `summary` to its top level, where `dirgeo ab --overhead` reads it.
    """
    unedited = timings[Variant("none", path)]
    if unedited.rounds < MIN_ROUNDS:
        return Result(
            Status.NOT_MEASURED, f"stopped after {unedited.rounds} rounds, which is too few to judge"
        )
    overhead = {
        name: timings[Variant(name, path)].over(unedited).median - 1
        for name, edit in EDITS.items()
        if edit.sites == (name,) and not edit.is_none
    }
    speed = flops / (unedited.milliseconds.median / 1e3)
    baselines = {v.path: t.ratio.median - 1 for v, t in timings.items() if v.path and v.edit == "none"}
    figures = ", ".join(f"{name} {share:+.1%}" for name, share in baselines.items())
    reason = f"With no edit, against stock Megatron: {figures}" if STOCK in timings else WITHOUT_TE
    return Result(
        Status.MEASURED,
        f"--dirgeo-qkv-path {path}. {reason}",
        {
            "summary": {"device": device, "path": path, "overhead": overhead, "flops_per_second": speed},
            "timings": {str(variant): asdict(timed) for variant, timed in timings.items()},
        },
    )


def step_time(context: Context, timings: Timings, name: str, path: str) -> Result:
    edited, unedited = timings[Variant(name, path)], timings[Variant("none", path)]
    own_cost, rounds = edited.over(unedited), f"in {edited.rounds} rounds"
    values = {"path": path, "over_none": asdict(own_cost)}
    if not (stock := timings.get(STOCK)):
        detail = f"{_growth(own_cost)} over the {unedited.milliseconds.median:.0f} ms of `none`, {rounds}"
        return Result(Status.MEASURED, detail, values)
    ratio = edited.over(stock)
    others = {v.path: t.ratio.median - 1 for v, t in timings.items() if v.edit == name and v.path != path}
    detail = (
        f"{_growth(ratio)} over stock Megatron's {stock.milliseconds.median:.0f} ms, and "
        f"{own_cost.median - 1:+.1%} over `none`, {rounds}"
    ) + "".join(f"; {other} path: {share:+.1%} over stock" for other, share in others.items())
    values["over_stock"] = asdict(ratio)
    if (target := STEP_TIME_TARGETS.get(name)) is None:
        return Result(Status.MEASURED, detail, values)
    met = ratio.median <= 1 + target
    return _judge(context, met, f"at most {target:+.1%} over stock", detail, values, edited.rounds)


def _growth(ratio: timing.Spread) -> str:
    return f"{ratio.median - 1:+.1%} (quartiles {ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})"


def step_memory(context: Context, timings: Timings, name: str, path: str) -> Result:
    """Compare a step's peak memory with and without an edit.

    This excludes the weights and the optimizer's state. No edit changes them, and they would hide a growth.
    """
    baseline, whose = (STOCK, "stock Megatron's") if STOCK in timings else (Variant("none", path), "`none`'s")
    edited, unedited = timings[Variant(name, path)], timings[baseline]
    if edited.peak_bytes is None or unedited.peak_bytes is None:
        raise Unavailable("needs a GPU")
    growth, target = edited.peak_bytes / unedited.peak_bytes - 1, MEMORY_TARGETS.get(name)
    detail = f"{growth:+.1%} over {whose} {unedited.peak_bytes / 2**30:.2f} GiB of activations"
    values = {"edited_bytes": edited.peak_bytes, "unedited_bytes": unedited.peak_bytes}
    if target is None or baseline != STOCK:
        return Result(Status.MEASURED, detail, values)
    return _judge(context, growth <= target, f"at most {target:+.1%}", detail, values)


def _against_a_copy(context: Context, site: str, shape: str) -> Result:
    copy, ours, moved = _time_beside(context, site, shape, operation.COPY)
    share, bandwidth = 1 / ours.ratio.median, moved / copy.milliseconds.median / 1e6
    detail = f"{share:.0%} of the copy's {bandwidth:,.0f} GB/s, in {ours.milliseconds.median:.2f} ms"
    values = {"bytes": moved, "copy": asdict(copy), "dirgeo": asdict(ours)}
    if site in operation.JOINT_TRAFFIC:  # known to be slower, which says nothing about this GPU
        return Result(Status.MEASURED, detail, values)
    target = f"at least {COPY_BANDWIDTH_TARGET:.0%}"
    return _judge(context, share >= COPY_BANDWIDTH_TARGET, target, detail, values, ours.rounds)


def _against_torch_compile(context: Context, site: str) -> Result:
    if not (context.on_gpu or shutil.which(os.environ.get("CXX", "g++"))):
        raise Unavailable("on a CPU, torch.compile needs a C++ compiler")
    compiled, ours, _ = _time_beside(context, site, "1.4B", operation.COMPILED)
    detail = f"{ours.ratio:.2f} times the {compiled.milliseconds.median:.2f} ms of torch.compile"
    values = {"torch.compile": asdict(compiled), "dirgeo": asdict(ours)}
    met, target = ours.ratio.median <= COMPILED_TIME_TARGET, f"at most {COMPILED_TIME_TARGET}"
    return _judge(context, met, target, detail, values, ours.rounds)


def _time_beside(
    context: Context, site: str, shape: str, baseline: str
) -> tuple[timing.Timing, timing.Timing, int]:
    """The baseline's timing, dirgeo's, and the bytes that dirgeo moves."""
    shape, tokens = (shape, operation.GPU_TOKENS) if context.on_gpu else ("small", 512)
    if site == QKV:
        calls, moved = operation.qkv_variants(shape, tokens, torch.bfloat16, context.device)
    else:
        calls = operation.variants(site, shape, tokens, torch.bfloat16, context.device)
        moved = tokens * operation.bytes_per_token(site, shape, torch.bfloat16)
    pair = {name: calls[name] for name in (baseline, operation.OURS)}
    if context.on_gpu:
        # Replay from a graph, because a slow host's launches take as long as the kernels. The copy is not
        # captured: it would then go to the GPU's copy engine, and be a fifth slower.
        pair |= {name: capture(call)[0].replay for name, call in pair.items() if name != operation.COPY}
    timings = timing.compare(pair, context.device, 15, context.deadline)
    return timings[baseline], timings[operation.OURS], moved


def _judge(
    context: Context, met: bool, target: str, detail: str, values: dict, rounds: int = MIN_ROUNDS
) -> Result:
    if not context.on_gpu:
        return Result(Status.MEASURED, detail, values)
    if rounds < MIN_ROUNDS:
        return Result(
            Status.NOT_MEASURED, f"stopped after {rounds} rounds, which is too few to judge: {detail}", values
        )
    return Result(Status.PASSED if met else Status.MISSED, f"{detail}; target: {target}", values)
