"""The stages that time the edit: its kernels, their launches, and a whole training step.

Targets apply on a GPU alone. On a CPU the same code runs at small shapes, and only reports its figures.
"""

import argparse
import os
import shutil
from dataclasses import asdict
from functools import partial

import torch

from .. import operation, timing, training_step
from .checks import Checks, Context, Result, Status, Unavailable

COPY_BANDWIDTH_TARGET = 0.8
STEP_TIME_TARGETS = {"value-full": 0.02, "value-exclude-self": 0.037}
"""The share of a step that the bytes moved predict; see docs/explanation/kernels.md."""
MEMORY_TARGETS = dict.fromkeys(["value-full", "value-exclude-self"], 0.01)
MIN_ROUNDS = 5
"""With fewer, a median is too noisy to hold against a target."""


def kernels(context: Context) -> Checks:
    """Compiling is slow and may fail, so all the comparisons with a copy come first."""
    return {
        f"{site} against {baseline}": partial(check, context, site)
        for baseline, check in (("a copy", _against_a_copy), ("torch.compile", _against_torch_compile))
        for site in operation.TRAFFIC
    }


def launches(context: Context) -> Checks:
    if not context.on_gpu:
        raise Unavailable("needs a GPU")
    from .. import launch_time

    def check(site: str) -> Result:
        timings = _compare(context, launch_time.variants(site, context.device), rounds=5)
        each = {name: 1e3 * t.milliseconds.median / launch_time.LAUNCHES for name, t in timings.items()}
        detail = "; ".join(f"{name}: {microseconds:.0f} µs" for name, microseconds in each.items())
        return Result(Status.MEASURED, detail, {"microseconds": each})

    return {f"host time per launch, {site}": partial(check, site) for site in launch_time.SITES}


def step(context: Context) -> Checks:
    shape, rounds = ("1.4B", 20) if context.on_gpu else ("tiny", MIN_ROUNDS)
    flags = training_step.flags_of(shape)
    options = argparse.Namespace(device=context.device, rounds=rounds)
    timings = training_step.measure(flags, options, [training_step.STEP], context.deadline)[
        training_step.STEP
    ]
    baseline, *edits = training_step.EDITS
    checks: Checks = {}
    for quantity, check in ("time", step_time), ("peak memory", step_memory):
        for name in edits:
            checks[f"{shape} step's {quantity}, {name}"] = partial(
                check, context, name, timings[name], timings[baseline]
            )
    return checks


def step_time(context: Context, name: str, edited: timing.Timing, unedited: timing.Timing) -> Result:
    ratio, target = edited.ratio, STEP_TIME_TARGETS.get(name)
    detail = (
        f"{ratio.median - 1:+.1%} (quartiles {ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}) "
        f"on {unedited.milliseconds.median:.0f} ms, in {edited.rounds} rounds"
    )
    values = {"edited": asdict(edited), "unedited": asdict(unedited)}
    if target is None:
        return Result(Status.MEASURED, detail, values)
    return _judge(
        context, ratio.median <= 1 + target, f"at most {target:+.1%}", detail, values, edited.rounds
    )


def step_memory(context: Context, name: str, edited: timing.Timing, unedited: timing.Timing) -> Result:
    """Without the weights and the optimizer's state, which no edit changes and which would hide a growth."""
    if edited.peak_bytes is None or unedited.peak_bytes is None:
        raise Unavailable("needs a GPU")
    growth, target = edited.peak_bytes / unedited.peak_bytes - 1, MEMORY_TARGETS.get(name)
    detail = f"{growth:+.1%} on {unedited.peak_bytes / 2**30:.2f} GiB beyond the weights and their state"
    values = {"edited_bytes": edited.peak_bytes, "unedited_bytes": unedited.peak_bytes}
    if target is None:
        return Result(Status.MEASURED, detail, values)
    return _judge(context, growth <= target, f"at most {target:+.1%}", detail, values)


def _against_a_copy(context: Context, site: str) -> Result:
    copy, ours, moved = _time_beside(context, site, operation.COPY)
    share, bandwidth = 1 / ours.ratio.median, moved / copy.milliseconds.median / 1e6
    detail = f"{share:.0%} of the copy's {bandwidth:,.0f} GB/s, in {ours.milliseconds.median:.2f} ms"
    values = {"bytes": moved, "copy": asdict(copy), "dirgeo": asdict(ours)}
    target = f"at least {COPY_BANDWIDTH_TARGET:.0%}"
    return _judge(context, share >= COPY_BANDWIDTH_TARGET, target, detail, values, ours.rounds)


def _against_torch_compile(context: Context, site: str) -> Result:
    if not (context.on_gpu or shutil.which(os.environ.get("CXX", "g++"))):
        raise Unavailable("on a CPU, torch.compile needs a C++ compiler")
    compiled, ours, _ = _time_beside(context, site, operation.COMPILED)
    detail = f"{ours.ratio:.2f} times its {compiled.milliseconds.median:.2f} ms"
    values = {"torch.compile": asdict(compiled), "dirgeo": asdict(ours)}
    return _judge(context, ours.ratio.median < 1, "below 1", detail, values, ours.rounds)


def _time_beside(context: Context, site: str, baseline: str) -> tuple[timing.Timing, timing.Timing, int]:
    """The baseline's timing, dirgeo's, and the bytes that dirgeo moves."""
    shape, tokens = ("1.4B", operation.GPU_TOKENS) if context.on_gpu else ("small", 512)
    variants = operation.variants(site, shape, tokens, torch.bfloat16, context.device)
    timings = _compare(context, {name: variants[name] for name in (baseline, operation.OURS)}, rounds=15)
    moved = tokens * operation.bytes_per_token(site, shape, torch.bfloat16)
    return timings[baseline], timings[operation.OURS], moved


def _compare(context: Context, variants: dict[str, timing.Call], rounds: int) -> dict[str, timing.Timing]:
    options = argparse.Namespace(device=context.device, rounds=rounds)
    return timing.compare(", ".join(variants), variants, options, context.deadline)


def _judge(
    context: Context, met: bool, target: str, detail: str, values: dict, rounds: int = MIN_ROUNDS
) -> Result:
    if not context.on_gpu:
        return Result(Status.MEASURED, detail, values)
    if rounds < MIN_ROUNDS:
        return Result(Status.NOT_MEASURED, f"cut after {rounds} rounds, too few to judge: {detail}", values)
    return Result(Status.PASSED if met else Status.MISSED, f"{detail}; target: {target}", values)
