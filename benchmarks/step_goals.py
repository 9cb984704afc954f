"""Time a step on Transformer Engine against its goal, and show which kernels make the difference.

Each value site takes turns in one process with stock Megatron, with Megatron's own fused QKV path, and with
`none` on dirgeo's. Without a GPU: `python -m tests.support.on_te -m benchmarks.step_goals SHAPE --shrunk`.
"""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from megatron_ext.cli.shared import console
from megatron_ext.geometry import dispatch
from megatron_ext.qualify.speed import step
from megatron_ext.qualify.speed.step import MEGATRONS_FUSED_QKV, STOCK, Variant
from megatron_ext.qualify.speed.timing import Call, Spread, Timing
from megatron_ext.versions import version_of

from . import timing

GOALS = {
    "1.4B": (0.008, 0.016),
    "8B-layers": (0.003, 0.006),
    "8B-layers-qk-norm": (0.0, 0.0),
    "1.4B-one-sequence": (0.015, 0.025),
}
"""The share that each of `EDITED` may add to stock Megatron's step."""
MEMORY_GOAL = 0.01
EDITED = Variant("value-full", "fused"), Variant("value-exclude-self", "fused")
BASELINES = {"stock": STOCK, "Megatron's fused QKV": MEGATRONS_FUSED_QKV, "none": Variant("none", "fused")}
SHRUNK = (
    "--num-layers 2 --hidden-size 64 --ffn-hidden-size 64 --kv-channels 16 --seq-length 16 --vocab-size 128"
)
"""The heads, their groups and the batch stay as they are."""
INTERPRETED = "--num-layers 1 --num-attention-heads 4 --num-query-groups 1 --global-batch-size 1"
"""Smaller still for QK-norm on a CPU, since Triton's interpreter takes its time for each head."""
KERNELS_SHOWN = 15


def kernel_milliseconds(call: Call, on_gpu: bool) -> Counter[str]:
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        call()
        torch.cuda.synchronize()
    totals: Counter[str] = Counter()
    for event in profiler.key_averages():
        totals[event.key] += (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3
    return totals


def print_kernels(profiles: Mapping[Variant, Counter[str]]) -> None:
    """The kernels whose time differs most between the variants. Their sum shows how long the GPU was busy."""

    def spread(kernel: str) -> float:
        times = [each[kernel] for each in profiles.values()]
        return max(times) - min(times)

    kernels = sorted(set().union(*profiles.values()), key=spread, reverse=True)[:KERNELS_SHOWN]
    rows = [[kernel[:80], *(f"{each[kernel]:.2f}" for each in profiles.values())] for kernel in kernels]
    rows.append(["all kernels", *(f"{each.total():.2f}" for each in profiles.values())])
    console.print_table(["ms in one step", *map(str, profiles)], rows)


def goal_rows(timings: Mapping[Variant, Timing], shape: str, is_judged: bool) -> list[list[str]]:
    def against(goal: float, share: float) -> str:
        return f"{goal:+.1%}: {'met' if share <= goal else 'MISSED'}" if is_judged else "not judged"

    rows, stock = [], timings[STOCK]
    for variant, goal in zip(EDITED, GOALS[shape], strict=True):
        edited = timings[variant]
        over = [_growth(edited.over(timings[baseline])) for baseline in BASELINES.values()]
        memory = ["-", "not judged"]
        if edited.peak_bytes and stock.peak_bytes:
            growth = edited.peak_bytes / stock.peak_bytes - 1
            memory = [f"{growth:+.2%}", against(MEMORY_GOAL, growth)]
        rows.append([shape, variant.edit, *over, against(goal, edited.over(stock).median - 1), *memory])
    return rows


def _growth(ratio: Spread) -> str:
    return f"{ratio.median - 1:+.2%} ({ratio.low - 1:+.2%} to {ratio.high - 1:+.2%})"


def _measure(context: Any, options: argparse.Namespace) -> None:
    """Report the timings before the profiler runs, which may fail or be cut short."""
    if options.device == "cpu" and "--qk-layernorm" in sys.argv:
        # Megatron's fused QK-norm is a Triton kernel. dirgeo's edit stays in torch, which is quicker.
        with mock.patch.dict(vars(dispatch)):
            import_module("tests.support.triton_interpreter").interpret_megatrons_kernels()
    built = step.variants(context, [*BASELINES.values(), *EDITED])
    calls = {variant: step.step_call(context, layers) for variant, layers in built.items()}
    case = f"a step of {options.shape}{', shrunk' if options.shrunk else ''}"
    named = timing.compare(case, {str(variant): call for variant, call in calls.items()}, options)
    with contextlib.redirect_stdout(sys.__stdout__):  # `with_model` hides what Megatron prints
        timing.report(
            f"step-goals-{options.shape}", {case: named}, {"flags": " ".join(sys.argv[1:])}, options
        )
        if options.json:
            return
        on_gpu = options.device == "cuda"
        rows = goal_rows(
            dict(zip(calls, named.values(), strict=True)), options.shape, on_gpu and not options.shrunk
        )
        columns = ["shape", "site", *(f"over {name}" for name in BASELINES), "goal", "peak memory", "goal"]
        console.print_table(columns, rows)
        print_kernels({variant: kernel_milliseconds(call, on_gpu) for variant, call in calls.items()})


def main() -> None:
    parser = timing.argument_parser(__doc__, rounds=20)
    parser.add_argument("shape", choices=GOALS)
    parser.add_argument("--shrunk", action="store_true", help="a tiny model of that kind, for a rehearsal")
    options = parser.parse_args()
    if not version_of("transformer-engine"):
        parser.error("This needs Transformer Engine. Without a GPU, use `python -m tests.support.on_te -m`.")
    if options.device == "cpu" and not options.shrunk:
        parser.error("These shapes need a GPU. On a CPU, pass --shrunk.")
    flags = [*step.flags_of(options.shape), *(SHRUNK.split() if options.shrunk else ())]
    if options.device == "cpu" and "--qk-layernorm" in flags:
        flags += INTERPRETED.split()
    step.with_model(flags, lambda context: _measure(context, options))


if __name__ == "__main__":
    main()
